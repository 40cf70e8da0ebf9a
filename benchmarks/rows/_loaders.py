"""What the rows of shuffling loaders share: the data in each library's format, and one pass.

The timer covers making the dataset and starting the workers. Every run starts with an empty cache,
which for the peers is a folder in memory. Only labels and checksums leave the workers.
"""

import multiprocessing
import os
import pickle
import random
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from benchmarks import clients, fixtures
from benchmarks.row import Contender, Work
from benchmarks.rows import _ranks
from benchmarks.targets import AtMost
from benchmarks.venue import Venue
from benchmarks.worker import peak_memory

BATCH_SIZE = 64


@dataclass(frozen=True)
class Data:
    """Shards of one class each. A sample's first byte is its class."""

    shards: int
    per_shard: int
    sample_bytes: int
    is_tokens: bool = False

    def samples(self, shard: int) -> Iterator[bytes]:
        generator = random.Random(shard)
        for _ in range(self.per_shard):
            yield bytes([shard]) + generator.randbytes(self.sample_bytes - 1)

    def traffic_targets(self, subject: str = "tffs") -> list[AtMost]:
        count = self.shards * self.per_shard
        size = count * self.sample_bytes
        return [
            AtMost("bytes_down", 1.1 * size, "fetches at most 1.1x the data", subject),
            AtMost("requests", count / 8, "makes a request for 8 samples or more", subject),
        ]


IMAGES = Data(40, 160, 110_000)
TOKENS = Data(8, 2048, 2048 * 2, is_tokens=True)


def configure_peers() -> None:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # Or it may ask PyPI.
    # Streaming imports these for its ready-made datasets, and for batches of their classes.
    for name in "streaming.vision", "streaming.text", "streaming.multimodal":
        sys.modules[name] = MagicMock()
    for name in "feature_extraction_utils", "tokenization_utils_base":
        sys.modules[f"transformers.{name}"] = MagicMock(BatchFeature=dict, BatchEncoding=dict)


def prepare(data: Data, venue: Venue) -> None:
    """Puts the same shards in the store in each format, with tffs's index."""
    configure_peers()
    import numpy as np
    from litdata.streaming import Cache, TokensLoader
    from streaming import MDSWriter

    from tffs.datasets import TarWriter

    folder, fs = venue.scratch / "data", clients.tffs_filesystem(venue.direct())
    columns = {"cls": "int", "data": "bytes"}
    mds_bytes = data.per_shard * (data.sample_bytes + 16) + 1024  # With its headers.
    layout: dict[str, Any] = {"chunk_size": data.per_shard}
    if data.is_tokens:
        layout = {"chunk_size": data.per_shard * 2048, "item_loader": TokensLoader()}
    (folder / "litdata").mkdir(parents=True)
    chunks, expected = Cache(str(folder / "litdata"), **layout), []
    with MDSWriter(out=str(folder / "mosaic"), columns=columns, size_limit=mds_bytes) as mds:
        for shard in range(data.shards):
            with TarWriter(venue.url(f"tar/{shard:02}-{{}}.tar"), fs=fs) as tar:
                for payload in data.samples(shard):
                    sample = {"cls": shard, "data": payload}
                    tar.write({"__key__": f"{len(expected):06}", **sample})
                    mds.write(sample)
                    chunks[len(expected)] = (
                        np.frombuffer(payload, "uint16") if data.is_tokens else sample
                    )
                    expected.append((shard, zlib.crc32(payload)))
            if data.is_tokens:
                fs.write_bytes(venue.url(f"bin/{shard:02}.bin"), b"".join(data.samples(shard)))
    chunks.done()
    chunks.merge()
    for path in folder.glob("*/*"):
        fixtures.put_file(venue, str(path.relative_to(venue.scratch)))
    shutil.rmtree(folder)
    (venue.scratch / "expected").write_bytes(pickle.dumps(sorted(expected)))
    len(_tffs_dataset(data, venue, fs))


def _tffs_dataset(data: Data, venue: Venue, fs: Any) -> Any:
    from tffs.datasets import IndexedDataset, TokenDataset

    if data.is_tokens:
        return TokenDataset(venue.url("bin/*.bin"), length=2048, dtype="uint16", fs=fs)
    return IndexedDataset(venue.url("tar/*.tar"), index_dir=venue.url("index"), fs=fs)


Library = Callable[[Data, Venue], Callable[..., Any]]
"""Imports, and returns `make(cache_folder, **loader_arguments)`."""


def tffs_loader(data: Data, venue: Venue) -> Callable[..., Any]:
    import tffs
    from tffs.datasets import Loader

    clients.tffs_filesystem(venue)

    def make(cache: Path, **arguments: Any) -> Any:
        return Loader(_tffs_dataset(data, venue, tffs.FileSystem()), shuffle=True, **arguments)

    return make


def webdataset_loader(data: Data, venue: Venue) -> Callable[..., Any]:
    """Through curl, which starts far sooner than the AWS CLI."""
    import webdataset
    from torch.utils.data import DataLoader

    sign = partial(clients.boto3_client(venue).generate_presigned_url, "get_object")
    keys = [venue.key(f"tar/{shard:02}-0.tar") for shard in range(data.shards)]
    urls = [sign({"Bucket": venue.bucket, "Key": key}) for key in keys]

    def make(cache: Path, **arguments: Any) -> Any:
        shards = webdataset.WebDataset(
            urls, shardshuffle=100, nodesplitter=webdataset.split_by_node
        )
        return DataLoader(shards.shuffle(1000), **arguments)

    return make


def litdata_loader(data: Data, venue: Venue) -> Callable[..., Any]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
    clients.boto3_client(venue)

    def make(cache: Path, **arguments: Any) -> Any:
        dataset = StreamingDataset(
            venue.url("data/litdata"),
            cache_dir=str(cache),
            item_loader=TokensLoader(2048) if data.is_tokens else None,
            shuffle=True,
            drop_last=False,
            max_cache_size="10GB",
            max_pre_download=8,
        )
        return StreamingDataLoader(dataset, **arguments)

    return make


def mosaic_loader(data: Data, venue: Venue) -> Callable[..., Any]:
    from streaming import StreamingDataLoader, StreamingDataset

    clients.boto3_client(venue)

    def make(cache: Path, **arguments: Any) -> Any:
        dataset = StreamingDataset(
            remote=venue.url("data/mosaic"), local=str(cache), shuffle=True, batch_size=BATCH_SIZE
        )
        # Its forked workers would share the index's connection, and get each other's replies.
        dataset.streams[0]._downloader.clean_up()
        return StreamingDataLoader(dataset, **arguments)

    return make


def contender(
    library: Library, data: Data, *, workers: int, ranks: int = 1, resume_after: int = 0
) -> Contender:
    """One epoch, or its rest after an earlier job has taken `resume_after` batches on each rank.

    The first batch, the classes and the workers' memory are those of rank 0.
    """
    figures: dict[str, float] = {}
    at_fork: list[int] = []

    def collate(samples: Sequence[Any]) -> tuple[list[tuple[int, int]], int]:
        payloads = [each["data"] if isinstance(each, dict) else each.tobytes() for each in samples]
        growth = peak_memory() - at_fork[-1] if workers else 0
        return [(payload[0], zlib.crc32(payload)) for payload in payloads], growth

    def job(make: Callable[..., Any], stop: int | None, venue: Venue) -> tuple[Work, _ranks.Check]:
        import torch.distributed as dist

        multiprocessing.current_process().daemon = False  # Or a rank could start no workers.
        saved = venue.scratch / f"{library.__name__}-{dist.get_rank()}"
        seen, state = pickle.loads(saved.read_bytes()) if resume_after and not stop else ([], None)

        def work() -> None:
            start = time.perf_counter()
            loader = make(batch_size=BATCH_SIZE, num_workers=workers, collate_fn=collate)
            if state:
                loader.load_state_dict(state)
            for batch, growth in islice(loader, stop):
                figures.setdefault("first_batch_seconds", time.perf_counter() - start)
                figures["worker_memory"] = max(figures.get("worker_memory", 0), growth)
                seen.append(batch)
            figures["classes"] = statistics.mean(len(dict(batch)) for batch in seen)
            if stop:
                saved.write_bytes(pickle.dumps((seen, loader.state_dict())))

        def check() -> bool:
            shares: list[Any] = [None] * ranks
            dist.all_gather_object(shares, seen)
            found = sorted(sample for share in shares for batch in share for sample in batch)
            return found == pickle.loads((venue.scratch / "expected").read_bytes())

        return work, check

    def set_up(venue: Venue) -> Work:
        configure_peers()
        os.register_at_fork(after_in_child=lambda: at_fork.append(peak_memory()))
        tempfile.tempdir = str(venue.scratch)  # Streaming leaves lock files there.
        cache = venue.scratch / "cache"
        make = partial(library(data, venue), cache)

        def start(stop: int | None) -> Work:
            shutil.rmtree(cache, ignore_errors=True)
            return _ranks.on_ranks(ranks, partial(job, make, stop), venue)

        if resume_after and not (venue.scratch / f"{library.__name__}-0").exists():
            fork = multiprocessing.get_context("fork")
            earlier = fork.Process(target=lambda: start(resume_after)().result())
            earlier.start()
            earlier.join()
        timed = start(None)
        return lambda: replace(timed(), figures=figures)

    return set_up
