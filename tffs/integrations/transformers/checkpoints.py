"""Trainer saves to its output_dir, and the ranks upload each checkpoint while training goes on."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

import tffs
from tffs.checkpoints.distributed.process_groups import ranks_of
from tffs.checkpoints.manager.background import BackgroundSave
from tffs.errors import path_error
from tffs.integrations.transformers.run_folder import STATE, RunFolder, step_of

_RANDOM_STATE = "rng_state"

Files = dict[str, int]
"""Each file's modification time, by its name in a checkpoint."""


class Checkpoints(TrainerCallback):  # type: ignore[misc]
    """Keeps a Trainer's checkpoints in any store, with the files of every machine.

    A save waits for the upload before it, and raises that one's error on every rank. So does the
    end of training. `save_total_limit` and `load_best_model_at_end` apply to the store too.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is the run's folder, which gets a `checkpoint-N` for each save."""
        self._folder = RunFolder(os.fspath(path).rstrip("/"))
        self._ranks = ranks_of(None)
        self._upload: BackgroundSave | None = None
        self._on_this_disk: set[int] = set()
        self._is_training = self._was_finished = False

    def latest(self) -> str | None:
        """A local copy of the last whole checkpoint, to resume from. None on a new run."""
        self._wait()
        step = self._folder.latest()
        return None if step is None else tffs.cached_path(self._folder.checkpoint(step))

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any
    ) -> None:
        is_the_run = os.path.realpath(args.output_dir) == os.path.realpath(self._folder.path)
        if is_the_run or "://" in args.output_dir:
            raise ValueError(f"output_dir {args.output_dir!r} must be a local folder of its own")
        self._wait()
        self._ranks = ranks_of(dist.group.WORLD if args.world_size > 1 else None, own=True)
        self._is_training, self._on_this_disk = True, set()
        self._was_finished = state.global_step >= state.max_steps
        with self._ranks.call("starting to train"):
            self._ranks.decide(state.global_step, lambda steps: self._check_start(min(steps)))
            best = self._ranks.from_first(partial(self._best_so_far, args, state))
        # Trainer forgets a best checkpoint that is not on this machine.
        if best is not None and step_of(state.best_model_checkpoint) != best:
            state.best_model_checkpoint = _local_folder(args, best)
        # Given a finished run, Trainer takes one more step. It must change and save nothing.
        for group in optimizer.param_groups if self._was_finished else ():
            group["lr"] *= 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step -= self._was_finished
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._was_finished:
            control.should_save = control.should_evaluate = control.should_log = False
        if control.should_save:  # A second save of one step would rewrite the files in flight.
            self._wait()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._wait()
        step, ranks = state.global_step, self._ranks
        local = Path(_local_folder(args, step))
        # Trainer may delete its folder during the upload. The Hub's push ignores this name.
        links = Path(args.output_dir, f"_tffs-upload-{ranks.rank}")
        with ranks.call(f"saving step {step}"):
            ranks.wait_for_all()  # Trainer does not wait for the other ranks' files.
            files = _files_in(local)
            names, has_all = ranks.scatter(files, _share_out)
            shutil.rmtree(links, ignore_errors=True)
            for name in names:
                _link(local / name, links / name)
            manifest = b"" if ranks.rank else (local / STATE).read_bytes()
        if has_all:
            self._on_this_disk.add(step)
        work = partial(self._send, step, links, manifest, args.save_total_limit or 0)
        self._upload = BackgroundSave(self._folder.checkpoint(step), work)

    def on_log(self, args: Any, state: Any, control: Any, *, logs: Any, **_: Any) -> None:
        """The log of the totals is the last hook before Trainer loads the best model."""
        if not (self._is_training and "train_runtime" in logs):
            return
        self._wait()
        with self._ranks.call("finding the best checkpoint"):
            best = self._ranks.from_first(lambda: state.best_model_checkpoint)
            if best and args.load_best_model_at_end:
                best = self._copy_of(best, args)
        state.best_model_checkpoint = best if best and os.path.isdir(best) else None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self._wait()

    def _wait(self) -> None:
        if self._upload is not None:
            self._upload.wait()
            self._upload.raise_failure()

    def _check_start(self, step: int) -> None:
        tffs.makedirs(self._folder.path, exist_ok=True)  # A wrong bucket fails before any training.
        latest = self._folder.latest()
        if latest is not None and latest > step:
            cause = f"The run has reached step {latest}, but training starts at {step}. Pass "
            cause += "resume_from_checkpoint=run.latest(), or use another folder"
            raise path_error(FileExistsError, self._folder.path, cause)
        if latest == step and not self._was_finished:
            path = self._folder.checkpoint(step)
            if not any(name.startswith(_RANDOM_STATE) for name in tffs.listdir(path)):
                raise ValueError(
                    f"{path!r} was saved with save_only_model, so it lacks the optimizer and the "
                    "schedule. Load it with from_pretrained, and train into another folder"
                )

    def _best_so_far(self, args: Any, state: Any) -> int | None:
        """The best evaluation's step, or if that one was not saved, the best that was."""
        best: int | None = state.best_global_step
        is_saved = args.save_strategy != "steps" or not (best or 0) % (state.save_steps or 1)
        is_needed = is_saved and args.load_best_model_at_end  # If it is missing, the end says so.
        if best is None or is_needed or self._folder.is_whole(best):
            return best
        if not self._folder.is_whole(state.global_step):
            return None
        saved = json.loads(tffs.read_bytes(f"{self._folder.checkpoint(state.global_step)}/{STATE}"))
        return step_of(saved["best_model_checkpoint"])

    def _send(self, step: int, links: Path, manifest: bytes, limit: int) -> None:
        folder, ranks = self._folder, self._ranks
        try:
            with ranks.resumed(f"uploading step {step}"):
                if not ranks.rank and not folder.is_whole(step):
                    folder.remove(step)  # What a killed job left.
                ranks.wait_for_all()
                if links.exists():
                    tffs.sync(links, folder.checkpoint(step))
                ranks.wait_for_all()
                if not ranks.rank:
                    tffs.write_bytes(f"{folder.checkpoint(step)}/{STATE}", manifest)
                    if limit > 0:
                        folder.prune(limit, step_of(json.loads(manifest)["best_model_checkpoint"]))
        finally:
            shutil.rmtree(links, ignore_errors=True)

    def _copy_of(self, best: str, args: Any) -> str:
        """A folder on this rank's disk with the weights of what rank 0 calls `best`."""
        step = step_of(best) or 0
        path = self._folder.checkpoint(step)
        if step in self._on_this_disk and os.path.isdir(local := _local_folder(args, step)):
            return local
        tffs.invalidate(path)
        if self._folder.is_whole(step):
            return tffs.cached_path(path, exclude=["optimizer*", f"{_RANDOM_STATE}*"])
        if os.path.isfile(f"{best}/{STATE}"):  # The run began without this callback.
            return best
        cause = "This best checkpoint is missing. Copy it here and resume, or turn off "
        raise path_error(FileNotFoundError, path, f"{cause}load_best_model_at_end")


def _local_folder(args: Any, step: int) -> str:
    return os.path.join(args.output_dir, f"checkpoint-{step}")


def _files_in(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path != folder / STATE)
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in paths}


def _share_out(seen: list[Files]) -> list[tuple[list[str], bool]]:
    """For each rank, the files that it uploads, and whether its disk has all of the weights.

    A disk may hold an earlier job's file, so the newest counts. Ranks that share it take turns.
    """
    newest: dict[str, tuple[int, list[int]]] = {}
    for rank, files in enumerate(seen):
        for name, time in files.items():
            if name not in newest or time > newest[name][0]:
                newest[name] = time, []
            if time == newest[name][0]:
                newest[name][1].append(rank)
    shares: list[list[str]] = [[] for _ in seen]
    for turn, (name, (_, holders)) in enumerate(newest.items()):
        shares[holders[turn % len(holders)]].append(name)
    needed = {name: time for name, (time, _) in newest.items() if _RANDOM_STATE not in name}
    return [(own, needed.items() <= files.items()) for own, files in zip(shares, seen, strict=True)]


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some network disks have no hard links.
        shutil.copyfile(source, target)
