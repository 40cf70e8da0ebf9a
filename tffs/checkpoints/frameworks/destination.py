"""Hands loaded arrays over as NumPy's, torch's or JAX's, on the device asked for."""

import functools
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy

from tffs._interpreter.forks import hold_forks
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.frameworks.device_copy import DeviceCopier
from tffs.checkpoints.tensors.batch import in_groups
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, dtype_name, read_entries
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.arrays import FLOAT4_PAIRS, Array, dtype_named

# Tensors bound for an accelerator are read this much at a time, two such groups at once.
_GROUP_BYTES = 256 << 20


def import_torch() -> Any:
    if (torch := _if_installed("torch")) is None:
        message = "framework='torch' and device= need PyTorch, which is not installed"
        raise ModuleNotFoundError(message, name="torch")
    return torch


class Destination:
    """Checked `framework=` and `device=` arguments. No framework means "as it was saved"."""

    def __init__(self, framework: str | None, device: Any) -> None:
        if framework not in (None, "numpy", "torch", "jax"):
            raise ValueError(f"framework must be 'numpy', 'torch' or 'jax', not {framework!r}")
        if framework == "jax" and device is not None:
            raise ValueError("device= is for torch. JAX's arrays go to jax.default_device")
        if framework == "jax" and _if_installed("jax") is None:
            message = "framework='jax' needs JAX, which is not installed"
            raise ModuleNotFoundError(message, name="jax")
        self.framework = framework
        self.takes_float4 = framework == "torch" and hasattr(import_torch(), "float4_e2m1fn_x2")
        self.flat_kind = "numpy" if device is None else "torch"
        """What the tensors of a format with no nesting are taken to have been saved as."""
        self._device = None
        if device is not None and str(device) != "cpu":
            if framework == "numpy":
                raise ValueError(f"device={device!r} needs framework='torch'")
            self._device = _checked_device(device)

    def load(
        self, tasks: TaskGroup, saved_as: Mapping[Entry, str], progress: Progress | None = None
    ) -> dict[Entry, Any]:
        """Read the entries at once. Each was saved as "numpy", "torch", "jax" or "bytes"."""
        entries = list(saved_as)
        groups = [entries]
        if self._device is not None:
            groups = list(in_groups(entries, lambda entry: entry.info.nbytes, _GROUP_BYTES))
        arrays = (
            read_entries(tasks, entries, progress)
            if len(groups) == 1
            else _drain(
                tasks.map(lambda group: read_entries(tasks, group, progress), groups, ahead=2)
            )
        )
        values = self.deliver(zip(arrays, saved_as.values(), strict=True))
        return dict(zip(entries, values, strict=True))

    def empty_on_device(self, info: TensorInfo, saved_as: str) -> Any:
        """A tensor for the caller to fill, or None if this one stays on the host."""
        if self._device is None or saved_as == "bytes" or (self.framework or saved_as) != "torch":
            return None
        torch = import_torch()
        like = _as_tensor(torch, numpy.empty(0, dtype_named(info.dtype)))
        if not isinstance(like, torch.Tensor):
            return None
        return torch.empty(info.shape, dtype=like.dtype, device=self._device)

    def deliver(self, arrays: Iterable[tuple[Array, str]]) -> list[Any]:
        """Convert each (array, what it was saved as), and move it to the device."""
        find = functools.cache(_if_installed)
        copier = None
        values = []
        for array, saved_as in arrays:
            value: Any = array
            if saved_as == "bytes":
                value = array.tobytes()
            elif (self.framework or saved_as) == "jax" and (jax := find("jax")):
                value = _as_jax(jax, array)
            elif (self.framework or saved_as) == "torch" and (torch := find("torch")):
                value = _as_tensor(torch, array)
                if self._device is not None and value is not array:
                    copier = copier or DeviceCopier(torch, self._device)
                    value = copier.move(value)
            values.append(value)
        if copier is not None:
            copier.finish()
        return values


def is_jax_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def jax_to_numpy(value: Any) -> Array:
    """On the CPU it is the same memory. A TypeError if the array has no plain data here."""
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError("a JAX key has no plain data. Save jax.random.key_data(key)")
    if not (value.is_fully_addressable or value.is_fully_replicated):
        raise TypeError("other processes hold parts of this JAX array")
    return numpy.asarray(value)


def as_parameter(value: Any, requires_grad: bool) -> Any:
    """A torch tensor as a Parameter on the same memory. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    can_learn = value.is_floating_point() or value.is_complex()
    return torch.nn.Parameter(value.detach(), requires_grad=requires_grad and can_learn)


def _drain(groups: Iterable[list[Array]]) -> Iterator[Array]:
    """Yield each array, and let go of it."""
    for group in groups:
        group.reverse()
        while group:
            yield group.pop()


def _if_installed(name: str) -> Any:
    try:
        with hold_forks():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        return None


def _checked_device(device: Any) -> Any:
    torch = import_torch()
    try:
        checked = torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise RuntimeError(f"The device {device!r} is not available: {reason}") from error
    return None if checked.type == "cpu" else checked


def _as_jax(jax: Any, array: Array) -> Any:
    """The array itself if JAX has no such dtype, or would narrow it, as it does 64 bits."""
    if dtype_name(array.dtype) not in (*CODES, "complex128"):
        return array
    is_exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if is_exact else array


def _as_tensor(torch: Any, array: Array) -> Any:
    """A tensor on the array's own memory, or the array itself if torch has no such dtype."""
    dtype = getattr(torch, dtype_name(array.dtype), None)
    if not isinstance(dtype, torch.dtype) or array.dtype.kind == "O":
        return array
    if array.dtype.type.__module__ == "numpy" and array.dtype != FLOAT4_PAIRS:
        return torch.from_numpy(array)
    if "int" in dtype_name(array.dtype):  # torch's int4 and its kin are names with no operations.
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
