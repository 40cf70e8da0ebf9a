"""A new process maps GPT-2: tffs its warm copy of the store's file, and safetensors a local one.

`tffs` asks the store for the current version, as every load does. On a distant link, that takes
several times as long as the load. Mapping reads nothing, so the `-and-read` contenders then sum
each tensor, as a first use.
"""

import os
import shutil
from collections.abc import Callable
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.row import Row, Work
from benchmarks.rows import load
from benchmarks.rows.warm_disk import LOCAL_FILE, TIER, make_folder_on_disk
from benchmarks.targets import Within
from benchmarks.venue import Venue


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    make_folder_on_disk(venue)
    shutil.copyfile(venue.scratch / GPT2, venue.scratch / LOCAL_FILE)
    with clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / TIER) as filesystem:
        filesystem.cached_path(venue.url(GPT2))
    os.sync()


row = Row(
    title="GPT-2 mapped from a warm cache, in a later process",
    prepare=prepare,
    check=load.check,
    targets=[
        Within(1.2, ["safetensors"]),
        Within(1.2, ["safetensors-and-read"], subject="tffs-and-read"),
    ],
)


def and_read(map_tensors: Callable[[], dict[str, Any]]) -> Work:
    def work() -> dict[str, Any]:
        tensors = map_tensors()
        for tensor in tensors.values():
            tensor.sum()
        return tensors

    return work


@row.contender("tffs")
def with_tffs(venue: Venue, *, mmap: bool = True) -> Work:
    import tffs

    filesystem = clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / TIER)
    options = {"framework": "torch", "mmap": mmap, "fs": filesystem}
    tffs.load_tensors(venue.url(clients.WARM_UP), **options)
    return lambda: tffs.load_tensors(venue.url(GPT2), **options)


@row.contender("safetensors")
def with_safetensors(venue: Venue) -> Work:
    from safetensors.torch import load_file

    load_file(venue.scratch / LOCAL_FILE)
    return lambda: load_file(venue.scratch / LOCAL_FILE)


row.contender("tffs-and-read")(lambda venue: and_read(with_tffs(venue)))
row.contender("safetensors-and-read")(lambda venue: and_read(with_safetensors(venue)))
