"""The map-style dataset of whole files."""

import hashlib
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy

from tffs.core import FileSystem
from tffs.core.runtime import TaskGroup
from tffs.datasets.checks import check_rank
from tffs.datasets.drivers import call_site
from tffs.datasets.files.finder import Paths
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.formats.signatures import POINTER_SIZES, refuse_pointer
from tffs.datasets.order.ranges import Integers
from tffs.datasets.order.seeds import shuffled
from tffs.datasets.pytorch import check_ranks_agree
from tffs.datasets.sources.map_dataset import MapDataset
from tffs.datasets.sources.source import Draw, RawSample, Run, SampleSource
from tffs.formats.errors import errors_with_path


class FileDataset(MapDataset):
    """Maps an index to `(path, bytes)`. A Loader or a sampler shuffles and splits it."""

    def __init__(
        self,
        paths: Paths,
        *,
        fs: FileSystem | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        """List the files, sorted, and pin each at its present version.

        For use with no sampler, `shuffle` puts the files in one fixed order that `seed` decides,
        and `rank` and `world_size` keep one share. `torch.distributed` is never asked, since a
        DistributedSampler would then split the share again.
        """
        rank, world_size = check_rank(rank, world_size) or (0, 1)
        self._seed = operator.index(seed) if shuffle else None
        self._share = slice(rank, None, world_size)
        self._pin(PinnedFiles(paths, fs, role="samples"))
        if world_size > 1:
            shared = {"files": self._files.fingerprint, "seed": self._seed}
            check_ranks_agree(call_site(shuffle, world_size), (rank, world_size), shared)

    def __len__(self) -> int:
        return len(self._order)

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """A batch, fetched in parallel. A DataLoader calls this by itself."""
        return list(self._files.core.tasks.map(self.__getitem__, indices))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<FileDataset of {len(self)} files, from {self._files.paths[0]!r}>"

    def _pin(self, files: PinnedFiles) -> None:
        order: Sequence[int] = range(len(files.paths))
        if self._seed is not None:
            order = array("q", shuffled(order, self._seed))
        self._files, self._order = files, order[self._share]

    def _draws(self) -> list[Draw]:
        return [Draw(_WholeFileSource(self._files, self._order), len(self._order))]

    def _sample(self, number: int) -> tuple[str, bytes]:
        """Reads through the memory tier, so that a DataLoader's next epoch can hit in it."""
        file = self._order[number]
        with self._files.open(file) as snapshot:
            return _with_path(self._files.paths[file], snapshot.read(0, snapshot.stat.size))


class _WholeFileSource(SampleSource):
    """Each file is a segment of one sample."""

    def __init__(self, files: PinnedFiles, order: Sequence[int]) -> None:
        self._order = numpy.array(order, "<i8")
        self._sizes: Integers = numpy.array(files.sizes)[self._order]
        self.is_one_share = len(order) < len(files.paths)
        fingerprint = f"{files.fingerprint} {hashlib.sha256(self._order.data).hexdigest()}"
        super().__init__(files, numpy.ones_like(self._order), fingerprint)

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        return self._sizes[starts]

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        file = int(self._order[run.segment])
        parse = partial(_with_path, self.files.paths[file])
        return self._fetch_ranges(file, [(0, run.size)], parse, memory, tasks)


def _with_path(path: str, data: bytes | memoryview) -> tuple[str, bytes]:
    if len(data) in POINTER_SIZES:
        with errors_with_path(path):
            refuse_pointer(data)
    return path, bytes(data)
