"""A cold, shuffled epoch of image-sized samples, on shards that are sorted by class."""

from functools import partial

from benchmarks.row import Row
from benchmarks.rows import _loaders
from benchmarks.rows._loaders import IMAGES, contender
from benchmarks.targets import AtLeast, AtMost, Faster

row = Row(
    title="A shuffled epoch of 6,400 samples of 110 kB, in 40 shards of one class each",
    prepare=partial(_loaders.prepare, IMAGES),
    check=lambda check, venue: check(),
    targets=[
        Faster(1.5, ["webdataset", "litdata", "mosaic"]),
        AtMost("first_batch_seconds", 1, "gives the first batch within 1 s"),
        AtLeast("classes", 28, "has at least 28 classes in a batch of 64"),
        AtMost("memory_growth", 512 * 2**20, "stays within the default budget of 512 MiB"),
        AtMost("worker_memory", 512 * 2**20, "keeps each worker within that budget"),
        *IMAGES.traffic_targets(),
        *IMAGES.traffic_targets("tffs-4-ranks"),
    ],
    repeats=3,
    contenders={
        "tffs": contender(_loaders.tffs_loader, IMAGES, workers=2),
        "tffs-no-workers": contender(_loaders.tffs_loader, IMAGES, workers=0),
        "tffs-4-ranks": contender(_loaders.tffs_loader, IMAGES, workers=2, ranks=4),
        # WebDataset and Streaming download one shard at a time in a worker, so they gain from more.
        "webdataset": contender(_loaders.webdataset_loader, IMAGES, workers=8),
        "litdata": contender(_loaders.litdata_loader, IMAGES, workers=2),
        "mosaic": contender(_loaders.mosaic_loader, IMAGES, workers=8),
    },
)
