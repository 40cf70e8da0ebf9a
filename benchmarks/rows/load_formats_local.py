"""GPT-2 from local files in the kernel's cache, against each format's own reader."""

from functools import partial

from benchmarks import fixtures
from benchmarks.row import Row, Work
from benchmarks.rows import _formats
from benchmarks.rows.load import check
from benchmarks.targets import Within
from benchmarks.venue import Venue


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    _formats.convert(venue)


def load(name: str, venue: Venue) -> Work:
    import tffs

    tffs.load_tensors(venue.scratch / name, keys=[])
    return lambda: tffs.load_tensors(venue.scratch / name)


row = Row(
    title="Load of GPT-2 from local files, in each format",
    prepare=prepare,
    check=check,
    targets=[
        Within(1, ["safetensors"]),
        Within(1, ["torch"], subject="tffs-torch"),
        Within(1, ["tensorflow"], subject="tffs-tensorflow"),
        *(Within(1.3, ["tffs"], subject=name) for name in ("tffs-torch", "tffs-tensorflow")),
    ],
    contenders={
        "tffs": partial(load, fixtures.GPT2),
        "tffs-torch": partial(load, _formats.TORCH),
        "tffs-tensorflow": partial(load, _formats.TENSORFLOW),
    },
)


@row.contender("safetensors")
def with_safetensors(venue: Venue) -> Work:
    from safetensors.numpy import load_file

    return lambda: load_file(venue.scratch / fixtures.GPT2)


@row.contender("torch")
def with_torch(venue: Venue) -> Work:
    import torch

    return lambda: torch.load(venue.scratch / _formats.TORCH, weights_only=True)


@row.contender("tensorflow")
def with_tensorflow(venue: Venue) -> Work:
    import tensorflow as tf

    def work() -> dict[str, object]:
        reader = tf.train.load_checkpoint(str(venue.scratch / _formats.TENSORFLOW))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    return work
