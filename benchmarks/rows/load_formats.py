"""The same cold load from each format. All but safetensors have CRCs to verify."""

from functools import partial

from benchmarks import clients, fixtures
from benchmarks.row import Row, Work
from benchmarks.rows import _formats
from benchmarks.rows.load import check
from benchmarks.targets import Within
from benchmarks.venue import Venue


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    _formats.convert(venue)
    for name in _formats.FILES:
        fixtures.put_file(venue, name)


def load(name: str, venue: Venue) -> Work:
    import tffs

    filesystem = clients.tffs_filesystem(venue)
    tffs.load_tensors(venue.url(clients.WARM_UP), fs=filesystem)
    return lambda: tffs.load_tensors(venue.url(name), fs=filesystem)


row = Row(
    title="Cold load of GPT-2 as safetensors, torch.save and a TensorFlow checkpoint",
    prepare=prepare,
    check=check,
    targets=[Within(1.3, ["tffs"], subject=name) for name in ("tffs-torch", "tffs-tensorflow")],
    contenders={
        "tffs": partial(load, fixtures.GPT2),
        "tffs-torch": partial(load, _formats.TORCH),
        "tffs-tensorflow": partial(load, _formats.TENSORFLOW),
    },
)
