"""Photos in a local folder, decoded, cropped and flipped as ImageNet's are, by the same workers."""

import io
import os
import random
from collections.abc import Callable
from typing import Any

from benchmarks.row import Row, Work
from benchmarks.targets import Within
from benchmarks.venue import Venue

CLASSES, PER_CLASS, SIDE = 20, 100, 224
OPTIONS: dict[str, Any] = {"batch_size": 64, "shuffle": True, "num_workers": 2}


def prepare(venue: Venue) -> None:
    import numpy
    from PIL import Image

    for label in range(CLASSES):
        coarse = numpy.random.default_rng(label).integers(256, size=(94, 125, 3), dtype="uint8")
        Image.fromarray(coarse).resize((500, 375)).save(photo := io.BytesIO(), "JPEG", quality=90)
        (folder := venue.scratch / f"photos/{label}").mkdir(parents=True)
        for number in range(PER_CLASS):
            (folder / f"{number}.jpg").write_bytes(photo.getvalue())


def augment(sample: tuple[str, bytes]) -> tuple[Any, int]:
    import numpy
    import torch
    from PIL import Image

    path, data = sample
    left, top = random.randrange(200), random.randrange(75)
    image = Image.open(io.BytesIO(data)).resize(
        (SIDE, SIDE), box=(left, top, left + 300, top + 300)
    )
    pixels = torch.from_numpy(numpy.array(image)).permute(2, 0, 1)
    return pixels.flip(2) if torch.rand(()) < 0.5 else pixels, int(path.split(os.sep)[-2])


class Folder:
    """What torchvision's ImageFolder does."""

    def __init__(self, venue: Venue) -> None:
        self._paths = sorted(map(str, venue.scratch.glob("photos/*/*.jpg")))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        with open(self._paths[index], "rb") as file:
            return augment((self._paths[index], file.read()))


def epoch(make: Callable[[], Any]) -> Work:
    from PIL import Image

    Image.preinit()  # Or each worker would import the decoders.
    return lambda: [label for _, labels in make() for label in labels.tolist()]


row = Row(
    title="A shuffled epoch of 2,000 local JPEG files, augmented by two workers",
    prepare=prepare,
    check=lambda labels, venue: sorted(labels) == sorted([*range(CLASSES)] * PER_CLASS),
    targets=[Within(1.05, ["torch"]), Within(1.05, ["torch"], subject="tffs-own-dataset")],
    uses_store=False,
)


@row.contender("tffs")
def with_file_dataset(venue: Venue) -> Work:
    from torch.utils.data import default_collate

    from tffs.datasets import FileDataset, Loader

    pattern = f"{venue.scratch}/photos/*/*.jpg"
    options = {"transform": augment, "collate_fn": default_collate, **OPTIONS}
    return epoch(lambda: Loader(FileDataset(pattern), **options))


@row.contender("tffs-own-dataset")
def with_own_dataset(venue: Venue) -> Work:
    from torch.utils.data import default_collate

    from tffs.datasets import Loader

    return epoch(lambda: Loader(Folder(venue), collate_fn=default_collate, **OPTIONS))


@row.contender("torch")
def with_torch(venue: Venue) -> Work:
    from torch.utils.data import DataLoader

    return epoch(lambda: DataLoader(Folder(venue), **OPTIONS))
