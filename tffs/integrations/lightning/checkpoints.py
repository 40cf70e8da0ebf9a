"""ModelCheckpoint decides what to save and to remove, and tffs does it in the store."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import fsspec

import tffs
from tffs.core.folders import scratch_folder
from tffs.errors import path_error
from tffs.integrations.lightning.positions import DataPositions, pl
from tffs.integrations.lightning.run_folder import INDEXES, RunFolder


class Checkpoints(DataPositions, pl.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A ModelCheckpoint for any store and any strategy, which also resumes tffs's datasets.

    The strategy saves under TMPDIR, and training waits while each machine uploads its files.
    A sharded checkpoint is never overwritten, so `last.ckpt` takes turns with `last-v1.ckpt`.
    """

    def __init__(self, dirpath: str | os.PathLike[str], **options: Any) -> None:
        """`dirpath` is the run's folder, and `options` are ModelCheckpoint's."""
        super().__init__(**options)
        path = os.fspath(dirpath).rstrip("/")
        self.dirpath = path if "://" in path else os.path.realpath(os.path.expanduser(path))
        self.save_last: bool = bool(self.save_last)  # A store has no links, so "link" is a copy.
        self._sharded: set[str] = set()

    def latest(self) -> str | None:
        """A local copy of the last whole checkpoint, for `ckpt_path`. None on a new run."""
        tffs.invalidate(self.dirpath)
        path = self._folder.latest()
        return path and tffs.cached_path(path)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self.dirpath = trainer.strategy.broadcast(self.dirpath)  # It may have the time in it.
        if self.dirpath.startswith("s3://"):  # Lightning reads `best_model_path` through fsspec.
            try:
                fsspec.get_filesystem_class("s3")
            except ImportError:
                tffs.register_fsspec("s3")
        if stage == "fit":
            with self._on_all_or_none(trainer):
                if trainer.is_global_zero:
                    self._folder.clear_unfinished()
                    self._sharded = {path for path, is_dir in self._folder.checkpoints() if is_dir}
            self._sharded = trainer.strategy.broadcast(self._sharded)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, module, checkpoint)
        # A run that ModelCheckpoint began keeps its best scores.
        states = checkpoint.get("callbacks", {})
        key = self.state_key.replace(type(self).__qualname__, "ModelCheckpoint", 1)
        states.setdefault(self.state_key, states.get(key))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        is_afresh = not (trainer.global_step or trainer.ckpt_path or trainer.fast_dev_run)
        with self._on_all_or_none(trainer):
            if is_afresh and trainer.is_global_zero and self._folder.latest():
                cause = (
                    "The run has checkpoints, but fit starts afresh. Pass ckpt_path=run.latest()"
                )
                raise path_error(FileExistsError, self.dirpath, f"{cause}, or use another folder")
        super().on_train_start(trainer, module)

    # ModelCheckpoint saves in these hooks, through the trainer that it is given.

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        super().on_train_batch_end(self._redirected(trainer), *others)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        super().on_train_epoch_end(self._redirected(trainer), module)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        super().on_validation_end(self._redirected(trainer), module)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        super().on_train_end(self._redirected(trainer), module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        super().on_exception(self._redirected(trainer), module, exception)

    def format_checkpoint_name(
        self, metrics: Any, filename: str | None = None, ver: int | None = None, **options: Any
    ) -> str:
        """A folder cannot be replaced in one step, so its name is passed over."""
        path: str = super().format_checkpoint_name(metrics, filename, ver, **options)
        if path in self._sharded:
            return self.format_checkpoint_name(metrics, filename, (ver or 0) + 1, **options)
        return path

    def file_exists(self, filepath: str, trainer: Any) -> bool:
        return bool(trainer.strategy.broadcast(trainer.is_global_zero and tffs.exists(filepath)))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """For `ckpt_path="last"`. Lightning would look on the local disk, and load nothing."""
        return {path} if self.save_last and (path := self.latest()) else set()

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.dirpath, self.FILE_EXTENSION)

    def _redirected(self, trainer: Any) -> Any:
        strategy = _View(trainer.strategy, remove_checkpoint=partial(self._remove, trainer))
        return _View(trainer, strategy=strategy, save_checkpoint=partial(self._save, trainer))

    def _save(self, trainer: Any, path: str, weights_only: bool = False) -> None:
        with _machine_folder(trainer) as (folder, is_owner):
            local = os.path.join(folder, os.path.basename(path))
            trainer.save_checkpoint(local, weights_only)
            with self._on_all_or_none(trainer):
                if isinstance(trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
                    trainer.strategy.checkpoint_io.teardown()  # Waits for the file.
                if trainer.is_global_zero:
                    tffs.makedirs(os.path.dirname(path), exist_ok=True)
                    self._folder.begin(path)
            with self._on_all_or_none(trainer):
                if is_owner and os.path.isdir(local):
                    tffs.sync(local, path, exclude=INDEXES)
            with self._on_all_or_none(trainer):
                if trainer.is_global_zero:
                    _publish(local, path)
                    self._folder.commit(path, is_latest=not weights_only)
            if trainer.strategy.broadcast(os.path.isdir(local)):
                self._sharded.add(path)

    def _remove(self, trainer: Any, path: str) -> None:
        self._sharded.discard(path)
        with self._on_all_or_none(trainer):
            if trainer.is_global_zero:
                self._folder.remove(path)

    @contextlib.contextmanager
    def _on_all_or_none(self, trainer: Any) -> Iterator[None]:
        """Waits for every rank to finish the block. If one fails in it, all raise."""
        try:
            yield
        except Exception:
            trainer.strategy.reduce_boolean_decision(False)
            raise
        if not trainer.strategy.reduce_boolean_decision(True):
            cause = "Another rank failed to read or write the run's checkpoints. See its error"
            raise path_error(OSError, self.dirpath, cause)


class _View:
    """An object, with some of its attributes replaced."""

    def __init__(self, target: object, **replaced: object) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


@contextlib.contextmanager
def _machine_folder(trainer: Any) -> Iterator[tuple[str, bool]]:
    """An empty folder, and whether this rank is the one that made it on its disk.

    Sharded strategies write to rank 0's path, so it has that name on every machine.
    """
    with contextlib.ExitStack() as stack:
        is_owner = trainer.is_global_zero
        folder = trainer.strategy.broadcast(is_owner and stack.enter_context(scratch_folder()))
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder, 0o700)
            is_owner = True
        if is_owner:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        trainer.strategy.barrier()  # Or a rank that saves might make the folder, and own nothing.
        yield folder, is_owner


def _publish(local: str, path: str) -> None:
    if not os.path.isdir(local):
        tffs.copy(local, path, overwrite=True)
    for index in INDEXES:
        if os.path.isfile(f"{local}/{index}"):
            tffs.copy(f"{local}/{index}", f"{path}/{index}")
