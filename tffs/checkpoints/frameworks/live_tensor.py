"""A tensor in the user's program, seen in one way whichever framework it belongs to."""

import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.frameworks.destination import is_jax_array, jax_to_numpy
from tffs.checkpoints.frameworks.device_copy import host_bytes
from tffs.checkpoints.frameworks.torch_internals import is_sharded_tensor, is_wrapper_subclass
from tffs.checkpoints.tensors.batch import view_of
from tffs.checkpoints.tensors.entries import TensorInfo, dtype_name
from tffs.formats.arrays import MAX_RANK, Array, dtype_named

# A tensor that has gaps, or is on an accelerator, is copied about this much at a time.
_COPY_BYTES = 16 << 20


class Extent(NamedTuple):
    """Where a tensor's elements lie. Addresses can be compared only within one `space`."""

    space: Hashable
    start: int
    stop: int
    first: int
    """The address of the element at index 0."""
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class LiveTensor:
    """A NumPy array or torch tensor that is to be saved, or filled by a restore."""

    value: Any
    info: TensorInfo
    is_torch: bool
    source_id: int = 0
    """The id of the user's object, which tells ties where the memory has no address."""
    is_kept: bool = True
    """Whether its owner keeps it alive until the whole file is written."""

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None if the value is no tensor. Raises TypeError for one that cannot be stored."""
        torch, source_id = sys.modules.get("torch"), id(value)
        if is_jax_array(value):
            value = jax_to_numpy(value)
        if isinstance(value, numpy.ndarray | numpy.generic):
            if "MaskedArray" in (kind.__name__ for kind in type(value).__mro__):
                raise TypeError("a masked array would lose its mask")
            value, is_torch = numpy.asarray(value), False
            dtype = dtype_name(value.dtype)
        elif torch is not None and isinstance(value, torch.Tensor):
            if is_sharded_tensor(value):
                raise TypeError(
                    "it is a ShardedTensor, as FSDP1 makes them. Use DTensors: pass device_mesh= "
                    "to FSDP, or use fully_shard. Or keep torch.distributed.checkpoint, with the "
                    "storage of tffs.integrations.dcp"
                )
            if value.is_meta:
                raise TypeError("a meta tensor has no plain data. Call its module's to_empty()")
            if value.layout != torch.strided or value.is_nested:
                raise TypeError("a sparse or nested tensor has no plain data")
            if type(value).__name__ == "DTensor":
                raise TypeError(
                    "it is a DTensor, of which a rank holds only a part. Make this call on every "
                    "rank, with group=torch.distributed.group.WORLD"
                )
            if is_wrapper_subclass(value):
                raise TypeError(
                    f"a {type(value).__name__} has no plain data. Convert it to a plain tensor, or "
                    "if it has __tensor_flatten__, use save_checkpoint"
                )
            value, is_torch = value.detach(), True
            dtype = str(value.dtype).removeprefix("torch.")
        else:
            return None
        if dtype not in CODES:
            raise TypeError(f"safetensors has no dtype for {dtype}")
        if value.ndim > MAX_RANK:
            raise TypeError(f"it has over {MAX_RANK} dimensions")
        return cls(value, TensorInfo(dtype, tuple(value.shape), value.nbytes), is_torch, source_id)

    @property
    def identity(self) -> Hashable:
        """Equal for two names of one tensor, among tensors that are all alive."""
        value = self.value
        if not self._has_address():
            return self.source_id
        if self.is_torch:
            flags = value.device, value.is_conj(), value.is_neg()
            return self.info, value.data_ptr(), value.stride(), flags
        return self.info, value.__array_interface__["data"][0], value.strides, value.dtype.isnative

    @property
    def extent(self) -> Extent:
        value, size = self.value, self.value.itemsize
        space: Hashable
        if self.is_torch:
            first, strides = value.data_ptr(), tuple(size * step for step in value.stride())
            space = None if value.is_cpu else value.device, value.is_conj() or value.is_neg()
        else:
            first, strides = value.__array_interface__["data"][0], value.strides
            space = None, not value.dtype.isnative
        reaches = [(count - 1) * step for count, step in zip(value.shape, strides, strict=True)]
        start = first + sum(reach for reach in reaches if reach < 0)
        stop = start + sum(map(abs, reaches)) + size
        return Extent(space if self._has_address() else self.source_id, start, stop, first, strides)

    def snapshot(self, memory: Array) -> "LiveTensor":
        """A copy in those bytes of host memory, which later training steps cannot change."""
        done = 0
        for chunk in self.chunks():
            memory[done : done + len(chunk)] = chunk
            done += len(chunk)
        copy = memory.view(dtype_named(self.info.dtype)).reshape(self.info.shape)
        return LiveTensor(copy, self.info, is_torch=False)

    @property
    def is_writable(self) -> bool:
        value = self.value
        axes = zip(value.shape, value.stride() if self.is_torch else value.strides, strict=True)
        repeats = self.info.nbytes and any(size > 1 and not stride for size, stride in axes)
        return not repeats and (self.is_torch or value.flags.writeable)

    @property
    def is_on_device(self) -> bool:
        return self.is_torch and not self.value.is_cpu

    @property
    def has_lasting_chunks(self) -> bool:
        """Whether `chunks` gives the tensor's own memory, so that keeping them costs nothing."""
        return self.is_kept and self._is_ready(self.value)

    def chunks(self) -> Iterator[memoryview]:
        """The elements in row-major order. They are the tensor's own memory where they can be."""
        parts = self._parts(self.value) if self.info.nbytes else ()
        if self.is_torch:
            for part in host_bytes(sys.modules["torch"], parts):
                yield view_of(part.numpy())
        else:
            for part in parts:
                native = numpy.ascontiguousarray(part, dtype_named(self.info.dtype))
                yield view_of(native.reshape(-1).view(numpy.uint8))

    def _has_address(self) -> bool:
        """False if it is empty, or on a device such as XLA, whose storages all claim to be at 0."""
        value = self.value
        if self.is_torch and value.data_ptr() <= value.storage_offset() * value.element_size():
            return False
        return self.info.nbytes > 0

    def _is_ready(self, value: Any) -> bool:
        """Whether its memory holds the bytes just as the file will."""
        if self.is_torch:
            is_lazy = value.is_conj() or value.is_neg()
            return bool(value.is_cpu and value.is_contiguous() and not is_lazy)
        return bool(value.flags.c_contiguous and value.dtype.isnative)

    def _parts(self, value: Any) -> Iterator[Any]:
        if self._is_ready(value) or value.nbytes <= _COPY_BYTES:
            yield value
        elif len(value) == 1:
            yield from self._parts(value[0])
        else:
            step = max(_COPY_BYTES * len(value) // value.nbytes, 1)
            for start in range(0, len(value), step):
                yield from self._parts(value[start : start + step])
