"""The map-style dataset of whole files."""

import hashlib
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy

from tffs.core import FileSystem
from tffs.datasets.finding import Paths
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.sources import Allocate, Fetch, Integers, Source
from tffs.datasets.splitting import check_rank, shuffled


class FileDataset:
    """Maps an index to `(path, bytes)`. A DataLoader's sampler shuffles and splits it."""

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
        self._files = PinnedFiles(paths, fs)
        order: Sequence[int] = range(len(self._files.paths))
        if shuffle:
            order = array("q", shuffled(order, operator.index(seed)))
        self._order = order[rank::world_size]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> tuple[str, bytes]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is outside a dataset of {len(self)} files")
        file = self._order[index]
        with self._files.open(file) as snapshot:
            return self._files.paths[file], snapshot.read(0, snapshot.stat.size)

    def __getitems__(self, indices: Iterable[int]) -> list[tuple[str, bytes]]:
        """A batch, fetched in parallel. A DataLoader calls this by itself."""
        return list(self._files.core.tasks.map(self.__getitem__, indices))

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<FileDataset of {len(self)} files, from {self._files.paths[0]!r}>"


class WholeFiles(Source):
    """A FileDataset as a Loader sees it: each file is a segment of one sample."""

    def __init__(self, dataset: FileDataset) -> None:
        files = dataset._files
        self._order = numpy.array(dataset._order, "<i8")
        self._sizes: Integers = numpy.array(files.sizes)[self._order]
        self.is_one_share = len(self._order) < len(files.paths)
        fingerprint = f"{files.fingerprint} {hashlib.sha256(self._order.data).hexdigest()}"
        super().__init__(files, numpy.ones_like(self._order), fingerprint)

    def sizes(self, starts: Integers, stops: Integers) -> Integers:
        return self._sizes[starts]

    def prepare(self, segment: int, numbers: Integers, allocate: Allocate) -> Fetch:
        file = int(self._order[segment])
        parse = partial(_with_path, self.files.paths[file])
        return self.prepare_ranges(file, [0], [self.files.sizes[file]], parse, allocate)


def _with_path(path: str, data: bytes | memoryview) -> tuple[str, bytes]:
    return path, bytes(data)
