"""A cold, shuffled epoch of small windows of tokens."""

from functools import partial

from benchmarks.row import Row
from benchmarks.rows import _loaders
from benchmarks.rows._loaders import TOKENS
from benchmarks.targets import Within

epoch = partial(_loaders.contender, data=TOKENS, workers=2)

row = Row(
    title="A shuffled epoch of 16,384 windows of 2,048 tokens, with two workers",
    prepare=partial(_loaders.prepare, TOKENS),
    check=lambda check, venue: check(),
    targets=[
        Within(1, ["litdata"]),
        *TOKENS.traffic_targets(),
        *TOKENS.traffic_targets("tffs-4-ranks"),
    ],
    repeats=3,
    contenders={
        "tffs": epoch(_loaders.tffs_loader),
        "tffs-4-ranks": epoch(_loaders.tffs_loader, ranks=4),
        "webdataset": epoch(_loaders.webdataset_loader),
        "litdata": epoch(_loaders.litdata_loader),
        "mosaic": epoch(_loaders.mosaic_loader),
    },
)
