"""`restore(since=)`: fetches what `into=` lacks, and changes it only once all of that is sound.

`since` only chooses the patches. They are tried on a copy of each block, and a tensor that would
not come out with the saved digest is fetched whole.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.native.patches import BLOCK
from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.frameworks.live_sums import WORKING_THREADS, take_sums
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.progress import ProgressOption
from tffs.checkpoints.restore.fill import FillTarget, read_tensors
from tffs.checkpoints.restore.shared_memory import overlapping_targets
from tffs.checkpoints.state.walk import Keys
from tffs.checkpoints.tensors.batch import ReadBatch, allocate, view_of
from tffs.checkpoints.tensors.checked_region import CheckedRegion
from tffs.checkpoints.tensors.chunked import ChunkedTensor, DeferredChunk
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, as_index, new_values
from tffs.checkpoints.tensors.patched_file import PatchedRegion, TensorPatches
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import whole_box


class _Change(NamedTuple):
    digest: str
    patches: TensorPatches


def update_tensors(
    since: int,
    tasks: TaskGroup,
    path: str,
    ranks: Ranks,
    targets: Mapping[Hashable, FillTarget],
    new: Mapping[Any, tuple[Entry, str]],
    destination: Destination,
    progress: ProgressOption,
) -> dict[Entry, Any]:
    """Like `read_tensors`, for targets that probably hold the step `since`."""
    # Shared memory would be patched twice.
    shared = {key for group in overlapping_targets(targets) for key in group}
    parts: dict[Hashable, FillTarget] = {}
    shards: dict[Hashable, Entry] = {}
    for key, target in targets.items():
        for number, (part, shard) in enumerate(_by_shard(target)):
            parts[key, number] = part
            if shard is not None and key not in shared and not target.cast_name:
                shards[key, number] = shard
    changes = _fetch_changes(tasks, shards, since)

    def patched(key: Hashable, offset: int, block: memoryview) -> memoryview:
        if not changes[key].patches.by_file:
            return block
        changes[key].patches.apply(offset, copy := numpy.array(block))
        return view_of(copy)

    sums = take_sums(tasks, {key: parts[key].tensor for key in changes}, patched)
    sound = {key for key, change in changes.items() if sums[key].digest == change.digest}
    staged = {key: _on_host(part) for key, part in parts.items() if key not in sound}
    # A tied tensor's name that `into=` lacks gets a copy of the one that it has.
    held = {t.entry: t.tensor for t in targets.values() if t.tensor.info == t.entry.info}
    to_copy = {entry: kind for entry, kind in new.values() if entry in held}
    to_fetch = {key: (entry, kind) for key, (entry, kind) in new.items() if entry not in held}
    loaded = read_tensors(tasks, path, ranks, staged, to_fetch, destination, progress)
    for key, copy in staged.items():
        parts[key].check_cast(copy.tensor.value)
    ranks.wait_for_all()
    writes: list[Callable[[], object]] = []
    for key, part in parts.items():
        memory = None if part.cast_name else part.own_bytes()
        if key in staged and memory is not None:
            writes.append(partial(staged[key].tensor.snapshot, memory))
        elif key in staged:
            part.store(staged[key].tensor.value)
        elif memory is not None:
            writes += changes[key].patches.tasks_for(0, memory)
        elif changes[key].patches.by_file:
            values = part.tensor.snapshot(memory := allocate(part.tensor.info.nbytes)).value
            changes[key].patches.apply(0, memory)
            part.store(values)
    tasks.run_all(lambda _, write: write(), writes, at_once=WORKING_THREADS)
    for entry, kind in to_copy.items():
        values = held[entry].snapshot(allocate(entry.info.nbytes)).value
        [loaded[entry]] = destination.deliver([(values, kind)])
    return loaded


def without_twins(tasks: TaskGroup, targets: Mapping[Keys, FillTarget]) -> dict[Keys, FillTarget]:
    """Keeps only one name of a tied tensor whose names were saved apart, with equal digests.

    Casting a `state_dict()` unties it. To compare the two copies' bytes would fetch both whole.
    """
    kept, seen = dict(targets), set()
    for key in (key for group in overlapping_targets(targets) for key in group):
        target = targets[key]
        shards = {part.box: shard for part, shard in _by_shard(target)}
        whole: dict[Hashable, Entry] = {box: each for box, each in shards.items() if each}
        changes = _fetch_changes(tasks, whole, since=sys.maxsize)  # No patches, only digests.
        digests = frozenset((box, change.digest) for box, change in changes.items())
        twin = target.tensor.identity, target.entry.info, digests
        if twin in seen and len(digests) == len(shards):
            del kept[key]
        seen.add(twin)
    return kept


def _by_shard(target: FillTarget) -> Iterator[tuple[FillTarget, Entry | None]]:
    """Its part of each saved shard, with that shard if the part is all of it."""
    entry, box = target.entry, target.box
    whole = [(whole_box(entry.info.shape), entry)]
    for place, shard in entry.chunks_near(box) if isinstance(entry, ChunkedTensor) else whole:
        axes = zip(box, place, strict=True)
        both = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in axes)
        axes = zip(box, both, strict=True)
        inside = tuple(range(b.start - a.start, b.stop - a.start) for a, b in axes)
        if all(both) and (part := LiveTensor.of(target.tensor.value[as_index(inside)])):
            yield replace(target, box=both, tensor=part), shard if both == place else None


def _fetch_changes(
    tasks: TaskGroup, shards: Mapping[Hashable, Entry], since: int
) -> dict[Hashable, _Change]:
    """For each shard that has a digest, what has changed in it."""
    batch, changes = ReadBatch(tasks), {}

    def plan(key: Hashable, entry: Entry) -> None:
        if isinstance(entry, DeferredChunk):
            batch.headers[entry.read_header].append(lambda: plan(key, entry.find()))
        elif isinstance(entry, StoredTensor) and isinstance(entry.region, CheckedRegion):
            region, patches = entry.region, TensorPatches(0, 0, [])
            if isinstance(region, PatchedRegion):
                blocks = range(-(-entry.info.nbytes // BLOCK))
                patches = region.file.plan_patches(batch, region.name, blocks, since)
            if region.sums.digest:
                changes[key] = _Change(region.sums.digest, patches)

    for key, shard in shards.items():
        plan(key, shard)
    batch.run()
    return changes


def _on_host(target: FillTarget) -> FillTarget:
    copy = LiveTensor(new_values(target.as_saved), target.as_saved, is_torch=False)
    return replace(target, tensor=copy, cast_name=None)
