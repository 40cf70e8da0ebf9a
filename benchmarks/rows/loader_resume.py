"""A job resumes an epoch with an empty cache. WebDataset cannot resume."""

from functools import partial

from benchmarks.row import Row
from benchmarks.rows import _loaders
from benchmarks.targets import AtMost

# In the middle of one of tffs's windows, where every run is open. After 50, none is.
resuming = partial(_loaders.contender, data=_loaders.IMAGES, workers=2, resume_after=42)

row = Row(
    title="The last 58% of a shuffled epoch of 110 kB samples, after a resume",
    prepare=partial(_loaders.prepare, _loaders.IMAGES),
    check=lambda check, venue: check(),
    targets=[AtMost("first_batch_seconds", 1, "gives the first batch within 1 s")],
    repeats=3,
    contenders={
        "tffs": resuming(_loaders.tffs_loader),
        "litdata": resuming(_loaders.litdata_loader),
        "mosaic": resuming(_loaders.mosaic_loader, workers=8),
    },
)
