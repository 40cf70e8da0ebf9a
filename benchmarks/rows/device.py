"""400 MB go from a GPU to a file in memory, and back. With no GPU, the tensors are on the CPU."""

from functools import partial
from typing import Any

from benchmarks.row import Row, Work
from benchmarks.rows._ranks import TENSORS, whole_tensor
from benchmarks.targets import Within
from benchmarks.venue import Venue


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def state() -> dict[str, Any]:
    return {f"layer{index}": whole_tensor(index).to(device()) for index in range(TENSORS)}


def functions(library: str) -> tuple[Any, Any]:
    """A `save(state, path)` and a `load(path)`."""
    import torch

    import tffs

    if library == "torch":
        return torch.save, partial(torch.load, map_location=device())
    load = partial(tffs.load_checkpoint, device=device())
    return lambda state, path: tffs.save_checkpoint(path, state), load


def saving(library: str, venue: Venue) -> Work:
    (save, load), tensors, path = functions(library), state(), venue.scratch / "device.ckpt"
    save(tensors, path)  # A job saves many times, and only the first pins memory.
    path.unlink()
    return lambda: save(tensors, path) or partial(load, path)


def loading(library: str, venue: Venue) -> Work:
    (save, load), path = functions(library), venue.scratch / "device.ckpt"
    save(state(), path)
    load(path)
    return partial(load, path)


def check(result: Any, venue: Venue) -> bool:
    loaded = result() if callable(result) else result
    (venue.scratch / "device.ckpt").unlink()
    return all(loaded[name].equal(tensor) for name, tensor in state().items())


row = Row(
    title="Save 400 MB from a GPU, and load it there",
    prepare=lambda venue: None,
    check=check,
    targets=[Within(1, ["torch"]), Within(1, ["torch-load"], subject="tffs-load")],
    uses_store=False,
)
for library in "tffs", "torch":
    row.contender(library)(partial(saving, library))
    row.contender(f"{library}-load")(partial(loading, library))
