"""Copies, with fsspec's callbacks and transactions. The core's runner carries out their plans."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK

from tffs.core import Components, tree
from tffs.core.read import reader_of
from tffs.core.runtime import Progress, TaskGroup
from tffs.core.store import Location
from tffs.errors import is_about
from tffs.integrations.fsspec.files.writers import open_in_transaction
from tffs.integrations.fsspec.namespace import directories, made_folders
from tffs.integrations.fsspec.transfers.plans import TransferRequest, make_plan
from tffs.plugin import Condition, Stat

_STREAM_BYTES = 4 << 20


def copy_all(
    core: Components,
    request: TransferRequest,
    condition_for: Callable[[Location], Condition],
    transaction: Any,
    callback: Any,
    missing_ok: bool = False,
) -> None:
    """`callback` counts files, and each of its branches the bytes of one."""
    plan, names = make_plan(core.tasks, request, condition_for, missing_ok=missing_ok)
    if not plan.transfers and isinstance(target := request.target.paths, str):
        # fsspec's own tests demand that the folder of a copy exists only if it holds a file.
        made_folders.note_written(request.target.locate(target))
    callback, lock = callback or DEFAULT_CALLBACK, threading.Lock()
    callback.set_size(len(plan.transfers))

    @contextlib.contextmanager
    def watch(transfer: tree.FileTransfer) -> Iterator[Progress]:
        with lock:
            branch = callback.branched(*names[transfer.target])
        try:
            with branch:
                yield progress_of(branch, transfer.stat)
        except FileNotFoundError as error:
            if not missing_ok or not is_about(error, transfer.source.path):
                raise
        with lock:
            callback.relative_update(1)

    copy_file = partial(_copy_file, core, transaction)
    plan = replace(plan, is_deferred=transaction is not None)
    tree.run_plan(core.tasks, core.copier, plan, watch=watch, copy_file=copy_file)


def copy_one(
    core: Components, transfer: tree.FileTransfer, transaction: Any, callback: Any
) -> None:
    """Copy a file, or make a directory. `callback` counts bytes."""
    progress = progress_of(callback, transfer.stat)
    if transfer.stat.is_dir:
        directories.make(transfer.target)
    else:
        _copy_file(core, transaction, core.tasks, transfer, progress)


def _copy_file(
    core: Components,
    transaction: Any,
    tasks: TaskGroup,
    transfer: tree.FileTransfer,
    progress: Progress,
) -> Stat:
    source, stat, target, condition, *_ = transfer
    if transaction is not None:
        with open_in_transaction(core, target, condition, transaction) as file:
            copy_to_file(core, tasks, source, file, progress)
    elif source.name == target.name and not condition.attributes:
        condition.check(target.path, stat)
    else:
        core.copier.copy_file(tasks, transfer, progress)
        made_folders.note_written(target)
    return stat


def copy_to_file(
    core: Components, tasks: TaskGroup, source: Location, file: Any, progress: Progress
) -> None:
    with reader_of(core.snapshots.pin(source), core.readers, eager=True) as reader:
        while data := reader.read(_STREAM_BYTES):
            tasks.check()
            file.write(data)
            progress(len(data))


def progress_of(callback: Any, stat: Stat) -> Progress:
    """Count a file's bytes in one of fsspec's callbacks, which are not made for several threads."""
    callback, lock = callback or DEFAULT_CALLBACK, threading.Lock()
    callback.set_size(stat.size)

    def advance(count: int) -> None:
        with lock:
            callback.relative_update(count)

    return advance
