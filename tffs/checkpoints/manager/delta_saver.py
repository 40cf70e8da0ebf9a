"""Saves each step of a run with `deltas=`: as what changed where that pays, and otherwise whole."""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.delta import EarlierFile
from tffs.checkpoints.manager.step_saver import StepSaver
from tffs.checkpoints.progress import ProgressOption
from tffs.checkpoints.save.baseline import Baseline
from tffs.checkpoints.save.group_save import GroupSave
from tffs.checkpoints.save.state_file import StateFile
from tffs.core.runtime import TaskGroup

# A delta keeps earlier files from being pruned, so it must be smaller than this share of the state.
_WORTHWHILE = 0.9


@dataclass(slots=True)
class _Chain:
    """The last whole step and the deltas since: each one's data file, and the last one's values."""

    files: dict[int, str] = field(default_factory=dict)
    baseline: Baseline = field(default_factory=Baseline)
    process: int = field(default_factory=os.getpid)  # A forked child's baseline is zeros.


class _Offer(NamedTuple):
    """What one rank would store."""

    base: str
    earlier_steps: set[int]
    delta_bytes: int
    whole_bytes: int


class DeltaSaver:
    def __init__(self, tasks: TaskGroup, saver: StepSaver, ranks: Ranks, deltas: int) -> None:
        self._tasks, self._saver, self._ranks, self._deltas = tasks, saver, ranks, deltas
        self._chain: _Chain | None = None

    def save(
        self,
        step: int,
        file: StateFile,
        group: GroupSave | None,
        metrics: dict[str, float],
        progress: ProgressOption,
    ) -> None:
        # The chain is put back only on success. A save that interrupts this one, from a signal
        # handler, or that follows its failure, is then whole.
        chain, self._chain = self._chain, None
        if chain is None or chain.process != os.getpid():
            chain = _Chain()
        last = max(chain.files, default=step)
        may_differ = last < step and len(chain.files) <= self._deltas
        whole, delta = chain.baseline.update(self._tasks, step, file, compare=may_differ)
        base = chain.files[last] if may_differ else ""
        offer = _Offer(base, delta.earlier_steps, delta.nbytes, whole.nbytes)
        name, ranks = None, self._ranks
        if needs := [chain.files[each] for each in ranks.decide(offer, _earlier_steps)]:
            group = group and replace(group, is_delta=True)
            name = self._saver.save(step, delta, group, metrics, progress, needs, base)
            name = ranks.from_first(lambda: name)
        saved = delta if name else whole
        if not name:
            group = group and replace(group, is_delta=False)
            name = self._saver.save(step, whole, group, metrics, progress)
            chain.files.clear()
            assert name is not None  # A whole step needs no other file.
        chain.files[step] = name
        folder = step_manifest.folder_of(name)
        own = group.file_name(folder, ranks.rank) if group and folder else name
        chain.baseline.stored(saved, EarlierFile(step, own))
        self._chain = chain

    def clear(self) -> None:
        self._chain = None


def _earlier_steps(offers: list[_Offer]) -> list[int]:
    """Those that the ranks' deltas need. Empty if the step is to be whole."""
    delta, whole = sum(o.delta_bytes for o in offers), sum(o.whole_bytes for o in offers)
    if len({offer.base for offer in offers}) > 1 or delta >= _WORTHWHILE * whole:
        return []
    return sorted(set().union(*(offer.earlier_steps for offer in offers)))
