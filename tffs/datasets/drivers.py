"""What the loader or trainer that drives a dataset will do with its samples.

These libraries tell a dataset nothing, so the facts are read from the call stack, here and nowhere
else. They serve to refuse a set-up, except for Lightning's: `fit_epoch`, `recount_lightning` and
`is_lightning_fetching`. A forked worker inherits its parent's stack.
"""

import contextlib
import hashlib
import sys
from collections import Counter
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from tffs.datasets.pytorch import distributed_rank, is_grad_enabled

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

    trainer_progress: float = 0
    """The epochs behind `transformers.Trainer`, by its own state, if it is training."""

    evaluates: bool = False
    """No gradients are taken, so the ranks need not keep step, and the order does not matter."""

    resumes_midway: bool | None = None
    """If a StatefulDataLoader is applying a state, whether it was taken before its loop ended."""

    gives_nothing: bool = False
    """That loader will ask for no sample, as the state's last batch was a short one."""

    reads_ahead: str = ""
    """If the driver fetches batches before it uses them, how to stop it."""

    def or_else(self, other: "DriverFacts") -> "DriverFacts":
        """These facts, filled in from `other` where they are unknown."""
        facts = zip(self, other, DriverFacts(), strict=True)
        return DriverFacts._make(
            theirs if own == unknown else own for own, theirs, unknown in facts
        )


def current_driver() -> DriverFacts:
    driver = DriverFacts(evaluates=not is_grad_enabled())
    for look in (_accelerate, _stateful_loader, _lightning, _trainer):
        with contextlib.suppress(AttributeError):  # Another version may lack what is read here.
            driver = driver.or_else(look())
    return driver


def current_batching() -> tuple[int, bool]:
    """The size of the batch that a DataLoader is fetching, and whether it drops a short one."""
    frame = _find(["torch"], "_IterableDatasetFetcher.fetch")
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        names = frame.f_locals if frame else {}
        return len(names["possibly_batched_index"]), names["self"].drop_last
    return 1, False


def _accelerate() -> DriverFacts:
    loader = _self(["accelerate"], "DataLoader")
    is_distributed = (distributed_rank() or (0, 1))[1] > 1
    dispatches = is_distributed and bool(_find(["accelerate"], "DataLoaderDispatcher."))
    reads_ahead = dispatches or not getattr(loader, "use_stateful_dataloader", True)
    fix = "give Accelerate use_stateful_dataloader=True, dispatch_batches=False"
    return DriverFacts(
        counts_epochs=bool(_find(["accelerate"], f"{type(loader).__name__}.__iter__")),
        splits_again=dispatches or bool(_find(["accelerate"], "IterableDatasetShard.")),
        reads_ahead=fix if reads_ahead else "",
    )


def _stateful_loader() -> DriverFacts:
    loader = _self(["torchdata"], "StatefulDataLoader.")
    if loader is None or not loader.next_iter_state:
        return DriverFacts()
    state = loader.next_iter_state
    is_midway = not state.get("_iterator_finished")
    has_ended = bool((state.get("fetcher_state") or {}).get("fetcher_ended"))
    return DriverFacts(resumes_midway=is_midway, gives_nothing=is_midway and has_ended)


def _lightning() -> DriverFacts:
    loop = _self(_LIGHTNING, "_FitLoop.")
    # A hook may read a dataset too, but not through a fetcher.
    if not (loop and _find(_LIGHTNING, "_DataFetcher.")) or _find(_LIGHTNING, "_EvaluationLoop."):
        return DriverFacts()
    # On a resume, the iteration begins before Lightning has corrected `current_epoch`.
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if epochs.started == epochs.processed:
        return DriverFacts(fit_epoch=epochs.processed)
    if batches.is_last_batch and batches.total.completed < batches.total.processed:
        return DriverFacts(fit_epoch=epochs.processed + 1)
    is_midway = loop.epoch_loop.restarting and batches.current.ready and not batches.is_last_batch
    reads_ahead = ""
    if fetcher := _self(_LIGHTNING, "_PrefetchDataFetcher."):
        try:
            len(fetcher.combined_loader.flattened[0])
        except TypeError:
            reads_ahead = "give the dataset a __len__ before Lightning saves it"
    return DriverFacts(
        fit_epoch=epochs.processed, fit_is_midway=bool(is_midway), reads_ahead=reads_ahead
    )


def _trainer() -> DriverFacts:
    if _find(["transformers"], "Trainer.evaluat"):
        return DriverFacts(evaluates=True)
    trainer = _self(["transformers"], "Trainer.train")
    is_callback = _find(["transformers"], "CallbackHandler.")
    if trainer is None or trainer.args.ignore_data_skip or is_callback:
        return DriverFacts()
    return DriverFacts(trainer_progress=trainer.state.epoch or 0)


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
            _settle_epoch(loop)
    return loop is not None


def _settle_epoch(loop: Any) -> None:
    """With `max_steps`, Lightning would carry an ended epoch's count of batches into the next."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    if epochs.current.processed != epochs.current.ready:
        return
    if batches.current.ready >= max(loop._combined_loader.limits):
        batches.reset_on_run()
        ended = epochs.current.ready
    else:  # It ended only because the run did.
        ended = epochs.current.ready - 1
    for counts in (epochs.current, epochs.total):
        counts.processed = counts.completed = ended


def is_lightning_fetching() -> bool:
    return _find(_LIGHTNING, "_DataFetcher.") is not None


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
