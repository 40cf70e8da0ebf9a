"""Storage for `torch.distributed.checkpoint` on any backend. The files are torch's usual ones."""

import contextlib
import dataclasses
import hashlib
import io
import os
import pickle
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch.distributed.checkpoint import filesystem as stock
from torch.distributed.checkpoint.planner import LoadItemType

from tffs.checkpoints.formats.torch import dcp
from tffs.checkpoints.frameworks.torch_internals import (
    dcp_file_prefix,
    default_store,
    is_wrapper_subclass,
    require_supported,
)
from tffs.checkpoints.readers.dcp import DTYPES, open_data
from tffs.checkpoints.readers.dcp_items import ItemReader, fetch_ends
from tffs.checkpoints.readers.files import Access, OpenFiles, with_fresh_stats
from tffs.checkpoints.save.upload import cleaning_up
from tffs.checkpoints.tensors.batch import ReadBatch, in_groups
from tffs.checkpoints.tensors.casts import check_cast
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.core import FileSystem, components_of, filesystem_or_default, tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import PathLike, join
from tffs.formats.arrays import dtype_named
from tffs.formats.errors import errors_with_path

__all__ = ["StorageReader", "StorageWriter"]

require_supported(__name__)

# Tensors that are not in host memory pass through it this much at a time.
_GROUP_BYTES = 256 << 20


class _Streams:
    """The `fs` that the methods inherited from torch's classes use."""

    def __init__(self, fs: FileSystem) -> None:
        self._fs = fs

    def init_path(self, path: PathLike) -> str:
        return os.fsdecode(path)

    def concat_path(self, path: str, name: str) -> str:
        return join(path, name)

    def create_stream(self, path: str, mode: str) -> Any:
        self._fs.invalidate(path)  # Another rank may just have replaced it.
        return self._fs.open(path, mode)


class StorageWriter(stock.FileSystemWriter):  # type: ignore[misc]
    """For `dcp.save` and `dcp.async_save`. An old checkpoint stays whole until the new one is.

    With `use_collectives=False` each rank replaces its own part, so give each save a new folder.
    tffs's readers refuse a folder whose ranks are from different saves.
    """

    def __init__(self, path: PathLike, *, fs: FileSystem | None = None) -> None:
        super().__init__(".", sync_files=False)
        self._tffs = filesystem_or_default(fs)
        self.fs = _Streams(self._tffs)
        self.path = self.fs.init_path(path)
        self._replaced: list[str] = []
        self.rank, self.use_collectives = None, True  # torch sets these from version 2.9 on.

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Runs on the coordinator, or with no collectives, on each rank for its own plan."""
        names = []
        with contextlib.suppress(FileNotFoundError, PermissionError):
            names = [name for name, _ in tree.children(components_of(self._tffs).locate(self.path))]
        ranks = range(len(plans)) if self.use_collectives else [self.rank]
        ours = "__" if self.use_collectives else f"__{self.rank}_"
        data = [name for name in names if name.startswith(ours) and name.endswith(dcp.SUFFIX)]
        # Metadata from a save with the other `use_collectives` would name deleted files.
        is_other = dcp.RANK_METADATA.fullmatch if self.use_collectives else dcp.METADATA.__eq__
        self._replaced = [*filter(is_other, names), *data]
        if not self.use_collectives:
            self.save_id = _shared_save_id(self.path)
        if not self.use_collectives and self.rank == 0:
            self._replaced += filter(_is_of_absent_rank, sorted(names))
        infix = f"{secrets.token_hex(4)}_" if data else ""
        return [
            dataclasses.replace(plan, storage_data=dcp_file_prefix(f"__{rank}_{infix}"))
            for rank, plan in zip(ranks, plans, strict=True)
        ]

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """As torch's, but with one atomic write in place of a rename."""
        if hasattr(stock, "CURRENT_DCP_VERSION"):
            metadata.version = stock.CURRENT_DCP_VERSION
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}
        metadata.storage_meta = self.storage_meta()
        path = join(self.path, dcp.metadata_name(None if self.use_collectives else self.rank))
        self._tffs.write_bytes(path, pickle.dumps(metadata))
        core = components_of(self._tffs)
        folder = core.locate(self.path)
        with cleaning_up():
            tree.remove_files(core.tasks, folder, [folder.child(n).path for n in self._replaced])

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True


class StorageReader(stock.FileSystemReader):  # type: ignore[misc]
    """For `dcp.load`. Fetches only the rank's parts. Like torch's own, it unpickles freely."""

    def __init__(self, path: PathLike, *, fs: FileSystem | None = None) -> None:
        super().__init__(".")
        self._tffs = filesystem_or_default(fs)
        self.fs = _Streams(self._tffs)
        self.path = self.fs.init_path(path)

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, *args, **kwargs)
        if kwargs.get("rank") and not kwargs.get("use_collectives", True):
            with errors_with_path(self.path):
                both = metadata, self.read_metadata(rank=0)
                dcp.check_one_save(each.storage_meta.save_id for each in both)
        self._described = metadata.state_dict_metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        with self._opened(plan.items) as (files, sources):
            files.read_twice(partial(self._read, files.tasks, sources, plan.items, planner))
        done = torch.futures.Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True

    @contextlib.contextmanager
    def _opened(self, requests: list[Any]) -> Iterator[tuple[OpenFiles, dict[Any, ItemReader]]]:
        core = components_of(self._tffs)
        index = with_fresh_stats(core.locate(join(self.path, dcp.METADATA)))
        with errors_with_path(index.path):
            indexes = (each.storage_index for each in requests)
            items = {each: dcp.item_of(vars(self.storage_data[each])) for each in indexes}
        files = OpenFiles(core, Access.PARTS)
        with contextlib.closing(files), files.tasks as tasks:
            data = open_data(files, index, items.values())
            yield (
                files,
                {at: ItemReader(tasks, at.fqn, data[it.file], it) for at, it in items.items()},
            )

    def _read(
        self, tasks: TaskGroup, sources: dict[Any, ItemReader], requests: list[Any], planner: Any
    ) -> None:
        fetch_ends(tasks, sources.values())
        values = [each for each in requests if each.type == LoadItemType.BYTE_IO]
        data = tasks.map(ItemReader.checked_data, [sources[each.storage_index] for each in values])
        for request, value in zip(values, data, strict=True):
            planner.load_bytes(request, io.BytesIO(value))
        targets = (
            (each, planner.resolve_tensor(each).detach())
            for each in requests
            if each.type != LoadItemType.BYTE_IO
        )
        for group in in_groups(targets, lambda pair: _size(pair[1]), _GROUP_BYTES):
            self._fill(ReadBatch(tasks), sources, group)
            for request, target in group:
                planner.commit_tensor(request, target)

    def _fill(
        self, batch: ReadBatch, sources: dict[Any, ItemReader], group: list[tuple[Any, Any]]
    ) -> None:
        copies, unusual = [], []
        for request, target in (pair for pair in group if pair[1].numel()):
            index, source = request.storage_index, sources[request.storage_index]
            described = self._described[index.fqn]
            dtype = described.properties.dtype
            name = str(dtype).removeprefix("torch.")
            if target.shape != request.lengths:
                raise ValueError(
                    f"A part of {index.fqn!r} is {request.lengths}, not {target.shape}"
                )
            may_be_wrapper = source.item.is_compressed and is_wrapper_subclass(target)
            if name not in DTYPES or may_be_wrapper or not source.is_plain:
                unusual.append((request, target))
                continue
            is_direct = target.is_cpu and target.dtype == dtype and type(target) is torch.Tensor
            host = target if is_direct else torch.empty(target.shape, dtype=dtype, device="cpu")
            here = (each.sizes for each in described.chunks if each.offsets == index.offset)
            sizes = next(each for each in here if each.numel())  # An empty one may start there too.
            starts = zip(request.storage_offsets, request.lengths, strict=True)
            box = tuple(range(start, start + length) for start, length in starts)
            entry = source.as_chunk(TensorInfo.of(name, tuple(sizes)))
            entry.plan_copy(batch, box, _as_array(host, dtype_named(name)))
            copies.append((index.fqn, target, host))
        batch.run()
        for name, target, host in copies:
            self._copy(name, target, host)
        readers = [sources[request.storage_index] for request, _ in unusual]
        data = batch.tasks.map(ItemReader.checked_data, readers)
        for (request, target), value in zip(unusual, data, strict=True):
            self._copy(request.storage_index.fqn, target, _unpickled_part(value, request))

    def _copy(self, name: str, target: Any, source: Any) -> None:
        dtypes = [str(each.dtype).removeprefix("torch.") for each in (source, target)]
        if source.dtype != target.dtype and type(source) is torch.Tensor and {*dtypes} <= DTYPES:
            saved, wanted = map(dtype_named, dtypes)
            check_cast(_as_array(source, saved), wanted, f"{name!r} of {self.path!r}")
        target.copy_(source)  # Onto itself it moves no data, but autograd sees the change.


def _shared_save_id(path: str) -> str:
    """The first rank to begin this save chooses it, and no rank waits for another."""
    own = dcp.SHARED_ID + secrets.token_hex(8)
    if not torch.distributed.is_initialized():
        return own
    store, key = default_store(), f"tffs/dcp/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    number = store.add(f"{key}/rank-{torch.distributed.get_rank()}", 1)
    return str(store.compare_set(f"{key}/{number}", "", own).decode())


def _is_of_absent_rank(name: str) -> bool:
    """Whether a larger job left the file, which a load would take for a part of the new save."""
    match = dcp.RANK_METADATA.fullmatch(name) or dcp.DATA_FILE.fullmatch(name)
    world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return match is not None and int(match[1]) >= world_size


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _unpickled_part(data: bytes, request: Any) -> Any:
    """Only torch can rebuild a subclass, and only the subclass knows how to cut itself."""
    tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    for axis, (start, length) in enumerate(
        zip(request.storage_offsets, request.lengths, strict=True)
    ):
        if length < tensor.size(axis):
            tensor = tensor.narrow(axis, start, length)
    return tensor


def _as_array(tensor: Any, dtype: numpy.dtype[Any]) -> Any:
    """On the same memory. torch hands over only the dtypes of NumPy itself."""
    if dtype.type.__module__ == "numpy":
        return tensor.numpy()
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
