"""What the loader or trainer that drives a dataset will do with its samples.

These libraries tell a dataset nothing, so the facts are read from the call stack. A forked worker
inherits its parent's stack. A library that is not recognised only goes without the warnings.
"""

import contextlib
import hashlib
import sys
from collections import Counter
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from tffs.datasets.pytorch import distributed_rank

_LIGHTNING = ["lightning", "pytorch_lightning"]

_made_at: Counter[str] = Counter()


class DriverFacts(NamedTuple):
    counts_epochs: bool = False
    """A loader of Accelerate's is starting, and sets the epoch from its own count."""

    splits_again: bool = False
    """Accelerate shares out over several processes what one of them reads."""

    fit_epoch: int | None = None
    """The epoch for which Lightning is fetching training batches."""

    fit_is_midway: bool = False
    """Lightning resumes in the middle of that epoch."""

    trainer_step: int | None = None
    """The steps made so far, if `transformers.Trainer` is fetching training batches."""

    resumes_midway: bool | None = None
    """If a StatefulDataLoader is applying a state, whether it was taken before its loop ended."""

    reads_ahead: str = ""
    """If the driver fetches batches before it uses them, how to stop it."""

    def or_else(self, other: "DriverFacts") -> "DriverFacts":
        """These facts, filled in from `other` where they are unknown."""
        facts = zip(self, other, DriverFacts(), strict=True)
        return DriverFacts._make(
            theirs if own == unknown else own for own, theirs, unknown in facts
        )


def current_driver() -> DriverFacts:
    driver = DriverFacts()
    for look in (_accelerate, _stateful_loader, _lightning, _trainer):
        with contextlib.suppress(AttributeError):  # Another version may lack what is read here.
            driver = driver.or_else(look())
    return driver


def _accelerate() -> DriverFacts:
    loader = _self(["accelerate"], "DataLoader")
    is_distributed = (distributed_rank() or (0, 1))[1] > 1
    dispatches = is_distributed and bool(_find(["accelerate"], "DataLoaderDispatcher."))
    reads_ahead = dispatches or not getattr(loader, "use_stateful_dataloader", True)
    fix = "Give Accelerate use_stateful_dataloader=True, dispatch_batches=False"
    return DriverFacts(
        counts_epochs=bool(_find(["accelerate"], f"{type(loader).__name__}.__iter__")),
        splits_again=dispatches or bool(_find(["accelerate"], "IterableDatasetShard.")),
        reads_ahead=fix if reads_ahead else "",
    )


def _stateful_loader() -> DriverFacts:
    loader = _self(["torchdata"], "StatefulDataLoader.")
    if loader is None or not loader.next_iter_state:
        return DriverFacts()
    return DriverFacts(resumes_midway=not loader.next_iter_state.get("_iterator_finished"))


def _lightning() -> DriverFacts:
    loop = _self(_LIGHTNING, "_FitLoop.")
    if loop is None or _find(_LIGHTNING, "_EvaluationLoop."):
        return DriverFacts()
    # On a resume, the iteration begins before Lightning has corrected `current_epoch`.
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if epochs.started == epochs.processed:
        return DriverFacts(fit_epoch=epochs.processed)
    if batches.is_last_batch and batches.total.completed < batches.total.processed:
        return DriverFacts(fit_epoch=epochs.processed + 1)
    is_midway = batches.current.ready > 0 and not batches.is_last_batch
    reads_ahead = ""
    if fetcher := _self(_LIGHTNING, "_PrefetchDataFetcher."):
        try:
            len(fetcher.combined_loader.flattened[0])
        except TypeError:
            reads_ahead = "For Lightning, give the dataset a __len__, or save at an epoch's end"
    return DriverFacts(fit_epoch=epochs.processed, fit_is_midway=is_midway, reads_ahead=reads_ahead)


def recount_lightning(batches: int, left: int) -> bool:
    """If Lightning is restoring a loader, have it count that `left` of its `batches` remain.

    It goes on from the count that it saved. At another batch size or world size it would cut the
    epoch short, or else miss its end, where validation and schedulers run. Returns whether
    Lightning is the caller.
    """
    loop = _self(_LIGHTNING, "_FitLoop._load_combined_loader_states")
    with contextlib.suppress(AttributeError, TypeError):
        counts = loop.epoch_loop.batch_progress.current
        # Of several loaders, a shorter one may be cycled, and so says nothing of the epoch.
        if counts.ready and batches >= max(loop._combined_loader.limits):
            change = batches - left - counts.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + change)
    return loop is not None


def _trainer() -> DriverFacts:
    trainer = _self(["transformers"], "Trainer.train")
    if trainer is None or _find(["transformers"], "Trainer.evaluat"):
        return DriverFacts()
    return DriverFacts(trainer_step=trainer.state.global_step)


def is_single_use_worker() -> bool:
    """Whether this is a DataLoader's worker that will exit at the end of the epoch."""
    frame = _find(["torch", "torchdata"], "_worker_loop")
    return frame is not None and not frame.f_locals.get("persistent_workers", True)


def _self(packages: list[str], name: str) -> Any:
    frame = _find(packages, name)
    return frame and frame.f_locals.get("self")


def _find(packages: list[str], name: str) -> FrameType | None:
    """The innermost running function of these packages whose name starts with `name`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (
        frame.f_code.co_qualname.startswith(name)
        and frame.f_globals.get("__name__", "").partition(".")[0] in packages
    ):
        frame = frame.f_back
    return frame


def call_site(*kind: object) -> str:
    """A name for the object being made, which is the same on each rank that makes it here.

    So an object that only some ranks make, as for evaluation, is never taken for another.
    """
    stack = [(frame.f_code.co_name, line) for frame, line in walk_stack(sys._getframe(1))]
    site = hashlib.sha256(repr([kind, stack]).encode()).hexdigest()[:16]
    _made_at[site] += 1
    return f"{site}/{_made_at[site]}"
