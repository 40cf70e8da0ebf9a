"""The pickle inside a torch.save file, and the older layout that has no zip around it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tffs.checkpoints.formats.torch import pickled_numpy
from tffs.checkpoints.formats.torch.unpickler import GlobalName, PickleSource, unpickle
from tffs.checkpoints.state.references import search, substitute
from tffs.checkpoints.state.stored import Placeholder, TensorRef
from tffs.errors import escaped
from tffs.formats.arrays import (
    FLOAT4_PAIRS,
    Array,
    Layout,
    Read,
    Undecodable,
    are_counts,
    checked_shape,
    dtype_named,
)
from tffs.formats.errors import Damaged

MAX_PICKLE = 1 << 30

# A stride of 0 lets a few bytes stand for any number of elements. This is for the whole file.
MAX_EXPANSION = 1 << 30

WRAPPER_KEY = "__class__"
"""A subclass that wraps other tensors, as torchao's do, is a dict of this and its attributes."""

_MOST_ATTRIBUTES = 100

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
    "_Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_NEWER_DTYPES = (
    "uint16",
    "uint32",
    "uint64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
_DTYPES = {*_STORAGE_DTYPES.values(), *_NEWER_DTYPES}

_ALL_DTYPES = {*_DTYPES, "complex32", "float4_e2m1fn_x2", "qint8", "quint8", "qint32"}

# For each kind that is not rebuilt: which argument is its shape, and what makes it a plain tensor.
_REFUSED = {
    "_rebuild_qtensor": ("quantized", 2, ".dequantize()"),
    "_rebuild_sparse_tensor": ("sparse", None, ".to_dense()"),
    "_rebuild_sparse_csr_tensor": ("sparse", None, ".to_dense()"),
    "_rebuild_nested_tensor": ("nested", None, ".unbind()"),
    "_rebuild_meta_tensor_no_storage": ("meta", 1, "real values"),
}


@dataclass(frozen=True, slots=True, eq=False)
class Storage:
    key: str
    dtype: str
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True, eq=False)
class StorageView:
    """A torch tensor. `layout` counts from the start of the storage `key`."""

    key: str
    layout: Layout
    conjugate: bool
    negate: bool


class TorchUnpickler:
    """Reads a pickle into a tree whose TensorRefs are keyed by their position in `tensors`.

    `torch_value` makes a "dtype", "device" or "Size" from its plain form. With `float4`, torch's
    pairs of 4-bit floats are tensors of FLOAT4_PAIRS.
    """

    def __init__(
        self,
        torch_value: Callable[[str, Any], Any] = lambda kind, plain: plain,
        *,
        swapped: bool = False,
        float4: bool = False,
    ) -> None:
        self.tensors: list[StorageView | Array | Undecodable] = []
        self.storage_sizes: dict[str, int] = {}
        self._bare_storages: set[Storage] = set()
        self.attributes: dict[int, dict[Any, Any]] = {}
        """The attributes of each tensor that has some. The tree lacks them."""
        self.parts: set[int] = set()
        """The tensors that Undecodables are made of, such as a sparse tensor's indices."""
        self._torch_value = torch_value
        self._dtype_names: dict[Any, str] = {}
        self._float4 = float4
        self._swapped = swapped
        self._expansion = 0
        self._builders: dict[str, Callable[..., Any]] = {
            **pickled_numpy.builders(self._numpy_array),
            **{
                f"torch._utils.{name}": partial(self._refuse, *how)
                for name, how in _REFUSED.items()
            },
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_with_dtype,
            "torch._utils._rebuild_parameter": self._parameter,
            "torch._utils._rebuild_parameter_with_state": self._parameter,
            "torch.nn.parameter.Parameter": self._parameter,
            "torch._utils._rebuild_device_tensor_from_numpy": lambda data, *_: data,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
            "torch._utils._rebuild_wrapper_subclass": lambda kind, *_: {WRAPPER_KEY: kind.name},
            "torch.Size": lambda sizes: torch_value("Size", [*checked_shape(sizes, "a size")]),
            "torch.device": self._device,
            "torch.torch_version.TorchVersion": lambda text: "" + text,
        }

    def load(self, stream: PickleSource) -> Any:
        root = unpickle(stream, self._builders, self._persistent, self._global)
        if not self._bare_storages:
            return root
        replacers: dict[type, Any] = {
            Storage: self._as_tensor,
            Placeholder: self._holder_of_storage,
        }
        return substitute(root, search(root, (Storage,))[1], replacers)

    def _global(self, name: str) -> Any:
        module, _, dtype = name.partition(".")
        if module != "torch" or dtype not in _ALL_DTYPES:
            return GlobalName(name)
        self._dtype_names[value := self._torch_value("dtype", dtype)] = dtype
        return value

    def _device(self, kind: Any, index: Any = None) -> Any:
        if type(kind) is not str or not (index is None or are_counts([index])):
            raise Damaged("A device has a bad type or index")
        return self._torch_value("device", kind if index is None else f"{kind}:{index}")

    def _as_tensor(self, storage: Storage) -> Any:
        """A storage that no tensor is a view of loads as a tensor of one dimension."""
        count = storage.nbytes // dtype_named(storage.dtype).itemsize
        return self._tensor(storage, 0, (count,), (1,))

    def _holder_of_storage(self, holder: Placeholder) -> Any:
        if not holder.name.startswith("torch._utils."):
            return holder
        self.parts.update(ref.key for ref in search(holder, (TensorRef,))[0])
        reason = f"tffs does not know {escaped(holder.name)}, so use torch.load"
        return self._reference(Undecodable("unknown", (), 0, reason))

    def _numpy_array(self, array: Array | Undecodable) -> Any:
        """An array of objects is a plain value. It cannot stay one if it may hold tensors."""
        if isinstance(array, Undecodable) or array.dtype != object:
            return self._reference(array)
        if all(each is None or isinstance(each, str | bytes | int | float) for each in array.flat):
            return array
        holder = Placeholder("numpy.ndarray", (array.shape,))
        holder.elements = list(array.flat)
        return holder

    def _reference(self, tensor: StorageView | Array | Undecodable) -> TensorRef:
        self.tensors.append(tensor)
        return TensorRef(len(self.tensors) - 1, "torch" if type(tensor) is StorageView else "numpy")

    def _persistent(self, identity: Any) -> Any:
        if type(identity) is not tuple or type(identity[0]) is not str:
            raise Damaged("A storage is not described by a tuple")
        if identity[0] == "module":  # The older layout keeps a module's source beside its class.
            return identity[1]
        _, kind, key, _, count, *rest = identity
        if type(kind) is not GlobalName or type(key) is not str or not are_counts([count]):
            raise Damaged("A storage has a bad type, key or size")
        dtype = _STORAGE_DTYPES.get(kind.name.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None:
            raise Damaged(f"The storage type {kind.name!r} is unknown")
        itemsize = dtype_named(dtype).itemsize
        size = self.storage_sizes[key] = max(self.storage_sizes.get(key, 0), count * itemsize)
        offset = 0
        if rest and rest[0] is not None:
            _, offset, count = rest[0]
            if not are_counts([offset, count]) or (offset + count) * itemsize > size:
                raise Damaged(f"A view reaches outside storage {key!r:.50}")
        self._bare_storages.add(storage := Storage(key, dtype, offset * itemsize, count * itemsize))
        return storage

    def _tensor_with_dtype(self, *args: Any) -> Any:
        if type(dtype := args[6]) is GlobalName:
            dtype_name = escaped(dtype.name.removeprefix("torch."))
        elif isinstance(dtype, tuple) or not (dtype_name := self._dtype_names.get(dtype, "")):
            raise Damaged("A tensor's dtype is not a name")
        return self._tensor(*args[:6], *args[7:], dtype_name=dtype_name)

    def _tensor(
        self, storage: Any, offset: Any, sizes: Any, steps: Any, *more: Any, dtype_name: str = ""
    ) -> Any:
        shape = checked_shape(sizes, "a tensor")
        if type(storage) is not Storage:
            return self._reference(
                Undecodable(
                    "unknown", shape, 0, "its storage is a nested pickle, so use torch.load"
                )
            )
        self._bare_storages.discard(storage)
        name = dtype_name or storage.dtype
        dtype = dtype_named(name) if name in _DTYPES else None
        if self._float4 and dtype_name == "float4_e2m1fn_x2":
            dtype = FLOAT4_PAIRS
        if dtype is None:
            reason = f"NumPy has no dtype for torch.{dtype_name}"
            reason += ', so pass framework="torch"' * (dtype_name == "float4_e2m1fn_x2")
            return self._reference(Undecodable(dtype_name, shape, storage.nbytes, reason))
        if (
            not isinstance(steps, tuple | list)
            or len(steps) != len(shape)
            or not are_counts([offset, *steps])
        ):
            raise Damaged("A tensor's offset or strides are not valid")
        # An axis of one element never moves, so its stride can be anything, even too large to use.
        strides = tuple(
            (step if size > 1 else min(step, storage.nbytes)) * dtype.itemsize
            for size, step in zip(shape, steps, strict=True)
        )
        start = offset * dtype.itemsize
        layout = Layout(dtype, shape, strides, storage.offset + start, self._swapped)
        span = layout.span
        if span and start + span > storage.nbytes:
            raise Damaged(f"A tensor of shape {shape} reaches outside storage {storage.key!r:.50}")
        flags = more[2] if len(more) > 2 and type(more[2]) is dict else {}
        conjugate, negate = (flags.get(name) is True for name in ("conj", "neg"))
        shared = 0 if conjugate or negate else span  # Applying a flag takes a copy.
        self._expansion += max(layout.nbytes - shared, 0)
        if self._expansion > MAX_EXPANSION:
            raise Damaged(f"Tensors claim over {MAX_EXPANSION} bytes more than the file stores")
        if (conjugate and dtype.kind != "c") or (negate and (dtype.kind == "b" or dtype.names)):
            raise Damaged(f"A {dtype} tensor has a flag that does not apply to it")
        return self._reference(StorageView(storage.key, layout, conjugate, negate))

    def _parameter(
        self, data: Any = None, requires_grad: Any = True, hooks: Any = None, state: Any = None
    ) -> Any:
        if data is None:
            return Placeholder("torch.nn.parameter.Parameter")
        if type(self._note_attributes(data, state)) is not TensorRef:
            return data
        return TensorRef(data.key, data.kind, requires_grad is True)

    def _subclass(self, function: Any, kind: Any, args: Any, state: Any) -> Any:
        name = function.name if type(function) is GlobalName else ""
        if name.startswith("torch._utils.") and name in self._builders and type(args) is tuple:
            return self._note_attributes(self._builders[name](*args), state)
        return Placeholder("torch.Tensor", (function, kind, args), state)

    def _note_attributes(self, tensor: Any, state: Any) -> Any:
        if type(state) is tuple and len(state) == 2:  # Its __dict__, and its slots.
            state = {**(state[0] or {}), **(state[1] or {})}
        if is_wrapper(tensor) and type(state) is dict:
            for name, value in state.items():
                inner = value if is_wrapper(value) else {"": value}
                tensor |= {f"{name:.200}.{key}".rstrip("."): part for key, part in inner.items()}
            if len(tensor) > _MOST_ATTRIBUTES:
                raise Damaged(f"A tensor has over {_MOST_ATTRIBUTES} attributes")
        elif type(tensor) is TensorRef and type(state) is dict:
            self.attributes[tensor.key] = state
        return tensor

    def _refuse(self, kind: str, shape_index: int | None, plain: str, *args: Any) -> Any:
        for part in (part for arg in args for part in (arg[:8] if type(arg) is tuple else [arg])):
            if type(part) is TensorRef:
                self.parts.add(part.key)
            elif type(part) is Storage:
                self._bare_storages.discard(part)
        shape = () if shape_index is None else checked_shape(args[shape_index], "a tensor")
        if kind == "sparse" and type(args[1]) is tuple:
            sizes = (part for part in args[1][:4] if isinstance(part, tuple))
            shape = checked_shape(next(sizes, ()), "a tensor")
        reason = f"{kind} tensors are not supported, so use torch.load, or save {plain} instead"
        return self._reference(Undecodable(kind, shape, 0, reason))


def is_wrapper(value: Any) -> bool:
    return type(value) is dict and WRAPPER_KEY in value


def read_legacy(
    read: Read, size: int, unpickler: TorchUnpickler
) -> tuple[Any, dict[str, int], int]:
    """The tree, each storage's offset, and the end of the last storage."""
    stream = _PickleStream(read, size)
    _magic, version, _system = (unpickle(stream) for _ in range(3))
    if type(version) is not int or version != 1001:
        raise Damaged("The version of this older torch.save layout is unknown")
    state = unpickler.load(stream)
    keys, sizes = unpickle(stream), unpickler.storage_sizes
    if (
        type(keys) is not list
        or {type(key) for key in keys} - {str}
        or sorted(keys) != sorted(sizes)
    ):
        raise Damaged("The list of storages does not match the tensors")
    offsets, end = {}, stream.tell()
    for key in keys:
        offsets[key] = end + 8  # After its count of elements.
        end += 8 + sizes[key]
    if end > size:
        raise Damaged(f"The file is truncated: its storages need {end} bytes, and it has {size}")
    return state, offsets, end


class _PickleStream:
    """The start of a file, for pickles whose length nothing states."""

    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        self._size = min(size, MAX_PICKLE)
        self._data = b""
        self._position = 0

    def read(self, length: int) -> bytes:
        start, end = self._position, self._position + length
        if end > len(self._data):
            self._extend(end)
        self._position = end
        return self._data[start:end]

    def readline(self) -> bytes:
        while (end := self._data.find(b"\n", self._position)) < 0:
            self._extend(len(self._data) + 1)
        return self.read(end + 1 - self._position)

    def tell(self) -> int:
        return self._position

    def _extend(self, end: int) -> None:
        if end > self._size:
            raise Damaged(f"The pickle is truncated, or over the limit of {MAX_PICKLE} bytes")
        held = len(self._data)
        self._data += self._read(held, min(max(end, 2 * held, 64 << 10), self._size) - held)
