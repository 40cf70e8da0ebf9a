"""Moves tensors to and from an accelerator. One pinned buffer fills while another drains."""

from collections.abc import Iterable, Iterator
from typing import Any

_BUFFER_BYTES = 32 << 20


class DeviceCopier:
    def __init__(self, torch: Any, device: Any, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self._torch = torch
        self._device = device
        self._buffer_bytes = buffer_bytes
        self._slots: list[tuple[Any, Any]] = []  # (buffer, the event that frees it), oldest first

    def move(self, tensor: Any) -> Any:
        """The tensor's copy on the device, which is whole once `finish` has returned."""
        if self._device.type != "cuda" or not tensor.numel():  # Only CUDA gains from pinning.
            return tensor.to(self._device)
        torch = self._torch
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        source = flat_bytes(torch, tensor)
        target = flat_bytes(torch, result)
        for start in range(0, len(source), self._buffer_bytes):
            piece = source[start : start + self._buffer_bytes]
            buffer = self._free_buffer()
            buffer[: len(piece)].copy_(piece)
            target[start : start + len(piece)].copy_(buffer[: len(piece)], non_blocking=True)
            self._slots.append((buffer, torch.cuda.current_stream(self._device).record_event()))
        return result

    def finish(self) -> None:
        while self._slots:
            self._slots.pop()[1].synchronize()

    def _free_buffer(self) -> Any:
        if len(self._slots) < 2:
            torch = self._torch
            return torch.empty(self._buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        buffer, drained = self._slots.pop(0)
        drained.synchronize()
        return buffer


def host_bytes(torch: Any, tensors: Iterable[Any]) -> Iterator[Any]:
    """Each tensor's `flat_bytes` on the host. The next is on its way while the caller has one.

    torch's allocator reuses a pinned buffer once the caller has let go of it.
    """
    copying: list[tuple[Any, Any]] = []  # (buffer, the event that fills it), oldest first

    def oldest() -> Any:
        buffer, filled = copying.pop(0)
        filled.synchronize()
        return buffer

    for tensor in tensors:
        plain = tensor.resolve_conj().resolve_neg()
        if tensor.device.type != "cuda":
            yield flat_bytes(torch, plain.cpu())
            continue
        buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        buffer.copy_(flat_bytes(torch, plain), non_blocking=True)
        copying.append((buffer, torch.cuda.current_stream(tensor.device).record_event()))
        if len(copying) > 1:
            yield oldest()
    while copying:
        yield oldest()


def flat_bytes(torch: Any, tensor: Any) -> Any:
    """A tensor's elements in row-major order, as uint8. A view of it, if it is contiguous."""
    # A tensor of one element counts as contiguous whatever its stride, which `view` rejects.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
