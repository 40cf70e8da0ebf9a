"""What the loader or trainer that drives a dataset will do with its samples.

These libraries tell a dataset nothing, so the facts are read from the call stack, here and nowhere
else. They serve to refuse a set-up, but for one: a stream follows `fit_epoch`, because a resumed
Lightning job tells it in no other way. A forked worker inherits its parent's stack.
"""

import contextlib
import hashlib
import sys
from collections import Counter
from collections.abc import Sized
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from tffs.datasets.pytorch import distributed_rank, is_grad_enabled

USE_CALLBACK = "Use tffs.integrations.lightning.Checkpoints in place of ModelCheckpoint"

_LIGHTNING = ["lightning", "pytorch_lightning"]
_LOCAL_STRATEGIES = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"}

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
        with contextlib.suppress(AttributeError, KeyError):  # Another version may lack these.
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
    # `estimated_stepping_batches` begins the iteration before the loop or a loader is restored.
    if saved := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        epochs = saved["fit_loop"]["epoch_progress"]["current"]
        is_last = saved["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"]
        is_midway = epochs["started"] > epochs["processed"] and not is_last
        return DriverFacts(fit_epoch=epochs["processed"], fit_is_midway=is_midway)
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


def is_in_lightning() -> bool:
    return _find(_LIGHTNING, "_FitLoop.") is not None


def check_lightning_strategy() -> None:
    """For a URL that fsspec is given. Sharded strategies take it for a local path."""
    frame = _find(_LIGHTNING, "ModelCheckpoint.setup")
    with contextlib.suppress(AttributeError, KeyError):
        names = frame.f_locals if frame else {}
        kinds = {kind.__name__ for kind in type(names["trainer"].strategy).__mro__}
        saves = names["stage"] == "fit" and (names["self"].save_top_k or names["self"].save_last)
        if saves and kinds & _LOCAL_STRATEGIES:
            raise ValueError(
                f"This strategy would write {names['self'].dirpath!r} to a local folder of that "
                f"name. {USE_CALLBACK}"
            )


def check_lightning_epoch(loader: Sized) -> None:
    """Lightning takes an epoch that `should_stop` cut short for a whole one."""
    loop = _self(_LIGHTNING, "_FitLoop.on_advance_start")
    with contextlib.suppress(AttributeError):
        batches = loop.epoch_loop.batch_progress
        is_cut = batches.current.ready and not batches.is_last_batch
        if loop.is_resuming and not loop.restarting and is_cut and _sets_pace(loader, loop):
            raise RuntimeError(
                "The checkpoint's epoch was stopped early, and Lightning would drop the rest of "
                f"it. {USE_CALLBACK}"
            )


def check_lightning_count(loader: Sized, left: int) -> None:
    """Lightning goes on from the count of batches that it saved, however many are `left`."""
    loop: Any = _find(_LIGHTNING, "_PrefetchDataFetcher.") and _self(_LIGHTNING, "_FitLoop.")
    with contextlib.suppress(AttributeError):
        counted = loop.epoch_loop.batch_progress.current.ready
        used = min(len(loader) - left, loop.max_batches - 1)
        is_resuming = loop.restarting and loop.trainer.training
        if is_resuming and counted not in (0, used) and _sets_pace(loader, loop):
            raise RuntimeError(
                f"Lightning resumes after batch {counted} of an epoch, but the loader after batch "
                f"{used}, so the epoch would lose or repeat samples. {USE_CALLBACK}"
            )


def _sets_pace(loader: Sized, loop: Any) -> bool:
    """Of several loaders, one that is cycled or cut short says nothing of Lightning's epoch."""
    loaders = loop._combined_loader.flattened
    is_own = any(each is loader for each in loaders)
    return is_own and (len(loaders) == 1 or len(loader) == loop.max_batches)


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
