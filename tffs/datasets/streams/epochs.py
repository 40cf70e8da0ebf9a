"""Which epoch each pass over a stream runs, whether in this process or in a DataLoader's workers.

A pass uses up its epoch once it has ended, or has given more samples than a look would. The
workers of one pass must run the same epoch, since the epoch deals the files to them. So the first
to arrive decides, and the others take its decision.
"""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from tffs.datasets import pytorch
from tffs.datasets.streams.shared import SharedValue

# The samples of a look after `set_epoch` or a loaded state. A DataLoader's look takes up to three
# batches from a worker. Each look halves the number, so a loop of short passes soon moves on.
_LOOK = 8192

# The decisions that are kept for workers which have not arrived yet.
_DECISIONS = 8

_Key = tuple[int, int, int, int]
"""A loader's seed and workers, the choices so far, and the pass's count since the last one."""


class Pass(NamedTuple):
    epoch: int
    number: int
    choices: int
    """The calls of `set_epoch` before it."""

    chosen: int | None
    """The epoch that `set_epoch` had asked for, if no earlier pass had used it."""

    look: int
    """It is only a look until it has given more samples than this."""


@dataclass
class Schedule:
    upcoming: int = 0
    look: int = 1
    choices: int = 0
    chosen: int | None = None
    """The argument of the last `set_epoch`, which is `upcoming` while `is_fresh`."""

    is_fresh: bool = False
    is_pinned: bool = False
    """Chosen twice in a row. Accelerate does so, and may replay a whole pass to resume."""

    used: int | None = None
    """The chosen epoch, once it is certain that a pass has trained on it."""

    passes: int = 0
    passes_at_choice: int = -1
    in_workers: bool = False
    """Whether workers have begun a pass since the last choice, and this process none."""

    running: int = 0
    """The workers that have not reached the end of the latest pass."""

    owed: int | None = None
    """The epoch of a state that workers loaded, and whose rest they have not given."""

    decisions: dict[_Key, tuple[Pass, int]] = field(default_factory=dict)
    """For each, the workers that have taken it, as bits."""

    def begin(self, epoch: int | None, look: int | None) -> Pass:
        chosen = self.chosen if self.is_fresh else None
        epoch, look = self.upcoming if epoch is None else epoch, look or self.look
        self.passes += 1
        self.look = max(look // 2, 1)
        return Pass(epoch, self.passes, self.choices, chosen, look)

    def keep(self, key: _Key, taken: Pass, takers: int) -> None:
        """A first pass is kept longer, since a later one can be counted from it."""
        self.decisions[key] = taken, takers
        alike = [other for other in self.decisions if (other[-1] == 1) == (key[-1] == 1)]
        if len(alike) > _DECISIONS:
            del self.decisions[alike[0]]

    def use(self, used: Pass) -> None:
        self.owed = None
        if not self.is_pinned:
            self.upcoming, self.look, self.is_fresh = used.epoch + 1, 1, False


class _Arrival(NamedTuple):
    """A worker's latest pass, and its count of `passes` since so many `choices`."""

    choices: int
    passes: int
    taken: Pass
    has_ended: bool = False


class Epochs:
    def __init__(self) -> None:
        self.schedule = SharedValue(Schedule())
        self._arrivals: dict[tuple[int, tuple[int, int] | None], _Arrival] = {}

    def choose(self, epoch: int) -> None:
        with self.schedule.locked() as now:
            now.is_pinned = now.chosen == epoch and now.passes_at_choice == now.passes
            now.upcoming, now.chosen, now.is_fresh, now.look = epoch, epoch, True, _LOOK
            now.choices, now.passes_at_choice = now.choices + 1, now.passes
            now.used, now.in_workers = None, False
            if now.owed != epoch:
                now.owed = None

    def begin(self, saved: int | None, fit_epoch: int | None) -> Pass:
        """A pass in this process. `saved` is a state's epoch, and `fit_epoch` Lightning's."""
        with self.schedule.locked() as now:
            now.in_workers = False
            return _begin(now, saved, fit_epoch)

    def skip_to(self, epoch: int) -> None:
        """Go on with this epoch, unless `set_epoch` asked for another."""
        with self.schedule.locked() as now:
            if not now.is_fresh:
                now.upcoming, now.look = epoch, 1

    @property
    def is_new_worker(self) -> bool:
        return _this_reader() not in self._arrivals

    def join(
        self, worker: int, workers: int, saved: int | None, fit_epoch: int | None, *, owes: bool
    ) -> Pass:
        """A pass in a worker. With `owes`, the rest of the `saved` epoch must not be lost."""
        at_start, last = self.schedule.last_seen.choices, self._arrivals.get(_this_reader())
        with self.schedule.locked() as now:
            # A new worker belongs to the pass for which it was started.
            choices = at_start if last is None else now.choices
            count = last.passes + 1 if last and last.choices == choices else 1
            key = (pytorch.loader_seed(), workers, choices, count)
            taken, takers = now.decisions.pop(key, (None, 0))
            if last and not taken and any(k[:-1] == key[:-1] and k > key for k in now.decisions):
                # A wrapper cycles the stream, and the others are so far ahead that it was dropped.
                taken = last.taken._replace(epoch=last.taken.epoch + 1)
            else:
                if taken is None or takers >> worker & 1:
                    if last and last.has_ended and _is_latest(now, last.taken):
                        now.use(last.taken)
                    taken, takers = _begin_in_workers(now, saved, fit_epoch, owes=owes), 0
                    now.running = workers
                if (takers := takers | 1 << worker).bit_count() < workers:
                    now.keep(key, taken, takers)
        self._arrivals[_this_reader()] = _Arrival(choices, count, taken)
        return taken

    def report(self, running: Pass, given: int, *, has_ended: bool = False) -> None:
        """Note that a pass has given so many samples here."""
        in_worker = pytorch.loader_worker() is not None
        with self.schedule.locked() as now:
            if not in_worker:
                # An outer pass takes the count back from an inner one.
                is_current = now.choices == running.choices or now.chosen == running.epoch
            else:
                is_current = _is_latest(now, running)
                is_late = now.choices != running.choices and now.chosen != running.epoch
                # A later choice is for the next pass, unless it is the first that this one had.
                if is_late and (running.chosen is None or not given):
                    raise RuntimeError(
                        f"set_epoch({now.chosen}) came after the workers had begun epoch "
                        f"{running.epoch}. Call it on the dataset before iter(), a loader's "
                        "state_dict() and accelerator.prepare"
                    )
                if has_ended and (last := self._arrivals.get(_this_reader())):
                    self._arrivals[_this_reader()] = last._replace(has_ended=True)
                    now.running -= is_current
            is_over = has_ended and not (in_worker and now.running)
            if is_current and (given > running.look or is_over):
                now.use(running)
                # Workers may fetch all of a small dataset for a look.
                if running.chosen is not None and (given > running.look or not in_worker):
                    now.used = running.epoch


def _begin(now: Schedule, saved: int | None, fit_epoch: int | None) -> Pass:
    if saved is None and now.owed is not None:
        epoch, now.owed = now.owed, None
        raise RuntimeError(
            f"The loader's state went to workers that stopped early, so the rest of epoch {epoch} "
            f"is not in this pass. Load the state again, or go on with set_epoch({epoch + 1})"
        )
    if fit_epoch is not None:  # Lightning takes no look.
        return now.begin(fit_epoch if saved is None and not now.choices else saved, 1)
    return now.begin(saved, None if saved is None or now.look > 1 else _LOOK)


def _begin_in_workers(
    now: Schedule, saved: int | None, fit_epoch: int | None, *, owes: bool
) -> Pass:
    begun, now.in_workers = _begin(now, saved, fit_epoch), True
    if saved is None:
        return begun
    if begun.chosen is not None and begun.chosen > saved:
        # torchdata drops the pass of a state whose loop had ended. The choice is for the next.
        return begun._replace(number=-1)
    # The state dies with these workers, so even a look uses it up.
    now.use(begun)
    now.owed = saved if owes else None
    return begun


def _is_latest(now: Schedule, running: Pass) -> bool:
    return (now.passes, now.choices) == (running.number, running.choices)


def _this_reader() -> tuple[int, tuple[int, int] | None]:
    return os.getpid(), pytorch.loader_worker()
