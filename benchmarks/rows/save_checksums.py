"""What checksums add to a save. `save_tensors` writes the same tensors with none."""

from functools import partial

import numpy

from benchmarks import clients
from benchmarks.row import Row, Work
from benchmarks.rows._ranks import SIDE, TENSORS
from benchmarks.targets import Within
from benchmarks.venue import Venue

NAME = "saved.ckpt"


def tensors() -> dict[str, numpy.ndarray]:
    random = numpy.random.default_rng(0)
    return {f"layer{index}": random.random((SIDE, SIDE), "float32") for index in range(TENSORS)}


def saving(function: str, venue: Venue) -> Work:
    import tffs

    save = partial(getattr(tffs, function), fs=clients.tffs_filesystem(venue))
    save(venue.url("warm-up.ckpt"), {"w": numpy.zeros(1)})
    return partial(save, venue.url(NAME), tensors())


def check(result: object, venue: Venue) -> bool:
    """Reads the file back, and deletes it so that the next contender cannot pass on it."""
    import tffs

    fs = clients.tffs_filesystem(venue.direct())
    loaded = tffs.load_tensors(venue.url(NAME), fs=fs)
    fs.remove(venue.url(NAME))
    return all(numpy.array_equal(loaded[name], each) for name, each in tensors().items())


row = Row(
    title="One process saves 400 MB, with and without checksums",
    prepare=lambda venue: None,
    check=check,
    targets=[Within(1.1, ["tffs-unchecked"])],
    contenders={
        "tffs": partial(saving, "save_checkpoint"),
        "tffs-unchecked": partial(saving, "save_tensors"),
    },
)
