"""The data that rows work on. Each file lies in the scratch directory too, to check against."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import clients
from benchmarks.link import THIN_BYTES
from benchmarks.venue import Venue

GPT2 = "gpt2/model.safetensors"


def put_warm_up_object(venue: Venue) -> None:
    """A tiny safetensors file, so that clients which read only tensors can warm up as well."""
    import numpy
    import safetensors.numpy

    put_objects(venue, {clients.WARM_UP: safetensors.numpy.save({"x": numpy.zeros(4, "float32")})})


def put_gpt2(venue: Venue) -> None:
    """Uploads GPT-2's real weights, once per venue. The thin link gets only some of them."""
    local = venue.scratch / GPT2
    if not local.exists():
        local.parent.mkdir()
        weights = _download("openai-community/gpt2", "model.safetensors")
        if venue.link_name == "thin":
            _save_some_tensors(weights, local)
        else:
            local.symlink_to(weights)
        put_file(venue, GPT2)


def put_file(venue: Venue, name: str) -> None:
    """Uploads a file of the scratch directory under the same name."""
    store = clients.obstore_store(venue.direct(), warm_up=False)
    store.put(venue.key(name), venue.scratch / name, chunk_size=16 * 2**20)


def put_objects(venue: Venue, objects: Mapping[str, bytes]) -> None:
    store = clients.obstore_store(venue.direct(), warm_up=False)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.put, map(venue.key, objects), objects.values()))


def write_random_file(venue: Venue, name: str, size: int) -> None:
    """Puts incompressible bytes in the scratch directory."""
    import numpy

    numpy.random.PCG64(size).random_raw(size // 8).tofile(venue.scratch / name)


def equals_file(pieces: Iterable[bytes | bytearray | memoryview], venue: Venue, name: str) -> bool:
    """Whether the pieces, joined, are exactly this file of the scratch directory."""
    with (venue.scratch / name).open("rb") as original:
        for piece in map(memoryview, pieces):
            if original.read(piece.nbytes) != piece.tobytes():
                return False
        return not original.read(1)


def _save_some_tensors(source: str, target: Path) -> None:
    from safetensors.numpy import load_file, save_file

    chosen, room = {}, THIN_BYTES
    for name, tensor in sorted(load_file(source).items()):
        if tensor.nbytes <= room:
            chosen[name], room = tensor, room - tensor.nbytes
    save_file(chosen, target)


def _download(repository: str, filename: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, filename)
    return cached if isinstance(cached, str) else hf_hub_download(repository, filename)
