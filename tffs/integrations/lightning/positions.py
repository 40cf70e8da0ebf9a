"""Keeps the training data and Lightning's loop at the same place, across a resume."""

import importlib
import sys
from typing import Any

from tffs.datasets import Loader

# Lightning comes as two packages, and a Trainer takes only its own package's callbacks.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
pl: Any = importlib.import_module("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch")


class DataPositions(pl.Callback):  # type: ignore[misc]
    """Left alone, Lightning drops a loader's state at times, and keeps its old count of batches."""

    _to_load: list[dict[str, Any]] | None = None
    _trained: tuple[int, list[dict[str, Any]]] = (-1, [])
    """A count of batches, and the loaders' states after so many."""

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        if own := list(filter(_is_loaders, states := _states_in(loop))):
            if own == states:  # Lightning would refuse other files, even after a whole epoch.
                states.clear()
            if _settle(loop, min(state["epoch"] for state in own), trainer.enable_validation):
                self._to_load = own

    def on_train_start(self, trainer: Any, module: Any) -> None:
        super().on_train_start(trainer, module)
        loaders, states, self._to_load = _loaders(trainer), self._to_load, None
        if states is not None:
            if len(loaders) != len(states):
                raise ValueError(
                    f"The checkpoint is from the middle of an epoch of {len(states)} tffs "
                    f"Loaders, but fit has {len(loaders)}. Change them after a whole epoch"
                )
            for loader, state in zip(loaders, states, strict=True):
                loader.load_state_dict(state)
            _recount(trainer, loaders)
        self._note_trained(trainer)

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        self._note_trained(trainer)
        super().on_train_batch_end(trainer, *others)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # A loader's own state may be off: it counts a batch whose step raised, and it takes a
        # pass that ended after one batch for a look.
        loop, (count, trained) = checkpoint["loops"]["fit_loop"], self._trained
        if loop["epoch_loop.batch_progress"]["total"]["processed"] == count:
            states, own = _states_in(loop), iter(trained)
            states[:] = [next(own, each) if _is_loaders(each) else each for each in states]

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._to_load = None
        super().on_exception(trainer, module, exception)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._to_load = None

    def _note_trained(self, trainer: Any) -> None:
        count = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self._trained = count, [loader.state_dict() for loader in _loaders(trainer)]


def _loaders(trainer: Any) -> list[Loader]:
    flattened = pl.utilities.CombinedLoader(trainer.train_dataloader).flattened
    return [each for each in flattened if isinstance(each, Loader)]


def _states_in(loop: dict[str, Any]) -> list[Any]:
    return loop["state_dict"].get("combined_loader", [])  # type: ignore[no-any-return]


def _is_loaders(state: object) -> bool:
    return isinstance(state, dict) and state.get("format") == "tffs-loader"


def _next_epoch(loop: dict[str, Any]) -> int:
    """The epoch in which a saved loop goes on. At its last batch's end, an epoch is over."""
    batches = loop["epoch_loop.batch_progress"]
    is_in_batch = batches["total"]["completed"] < batches["total"]["processed"]
    processed: int = loop["epoch_progress"]["current"]["processed"]
    return processed + bool(is_in_batch and batches["is_last_batch"])


def _settle(loop: dict[str, Any], loader_epoch: int, validates: bool) -> bool:
    """Make a saved loop one that Lightning resumes rightly. Returns whether it is mid-epoch."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    current, total = batches["current"], batches["total"]
    if current["ready"] > current["processed"]:  # A step raised, and will be taken again.
        batches["is_last_batch"] = False
        for counts in (current, total):
            counts["ready"] = counts["started"] = counts["processed"]
    epoch = _next_epoch(loop)
    if current["processed"] and not batches["is_last_batch"]:
        # After `should_stop` or `max_steps`, Lightning has counted the epoch as ended.
        epoch = min(epoch, loader_epoch)
        for counts in epochs.values():
            counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
        return True
    current.update(dict.fromkeys(current, 0))  # With `max_steps`, the next epoch would inherit it.
    if validates and batches["is_last_batch"] and epochs["current"]["started"] > epoch:
        return False  # The epoch's closing hooks are still to run.
    batches["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] += total["ready"] - total["completed"]
    total["completed"] = total["ready"]
    for counts in epochs.values():
        counts.update(dict.fromkeys(counts, epoch))
    return False


def _recount(trainer: Any, loaders: list[Loader]) -> None:
    """Validation and schedulers run when Lightning's count is full, so it must fit what is left.

    The batch size is known only here, after Lightning has read the checkpoint.
    """
    batches = trainer.num_training_batches
    if uncycled := [loader for loader in loaders if len(loader) >= batches]:
        loader = min(uncycled, key=len)
        count, left = trainer.fit_loop.epoch_loop.batch_progress.current, loader._batches_left()
        count.increment_by(min(len(loader) - left, batches - 1) - count.ready)
        if not left:
            _end_epoch(trainer)


def _end_epoch(trainer: Any) -> None:
    """Does what follows an epoch's last batch, where `drop_last` and a larger batch leave none."""
    loop = trainer.fit_loop.epoch_loop
    loop.reset()  # With the next line, this completes the restart, as a first batch would.
    loop.on_iteration_done()
    loop.batch_progress.is_last_batch = True
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if loop._should_check_val_epoch():
        trainer.validating, loop.val_loop.restarting = True, False
        loop.val_loop.run()
        trainer.training = True
