"""Lets a load begin on the disk tier while the store is still being asked for the version.

What is read from a guessed version must reach nobody until `confirm` has returned.
"""

from functools import partial

from tffs.core.cached import CachedSnapshot
from tffs.core.engine import Engine
from tffs.core.snapshot import Snapshot
from tffs.core.stores import Location
from tffs.errors import FileChangedError
from tffs.plugin import Stat

# A smaller file is read long before the store answers, so a guess would gain little.
LEAST_SIZE = 16 << 20


def guess_snapshot(engine: Engine, location: Location) -> Snapshot | None:
    """The version that was last seen on this machine, if any is known."""
    if engine.disk is None or location.store.plugin.uses_descriptors:
        return None
    file = engine.disk.last_seen(location.name)
    if file is None:
        return None
    snapshot = engine.snapshot(location, stat=Stat(file.size, 0, False, file.version))
    assert isinstance(snapshot, CachedSnapshot)
    snapshot.source.current = engine.pool.submit(partial(engine.find, location))
    return snapshot


def confirm(engine: Engine, snapshot: Snapshot) -> None:
    """Wait for the store's word, and raise FileChangedError if the snapshot was a wrong guess."""
    if engine.disk and isinstance(snapshot, CachedSnapshot):
        try:
            snapshot.source.check_guess(wait=True)
        except FileChangedError:
            engine.disk.forget_seen(snapshot.file.name)
            raise


def remember(engine: Engine, snapshot: Snapshot) -> None:
    if engine.disk and isinstance(snapshot, CachedSnapshot) and snapshot.file.size >= LEAST_SIZE:
        engine.disk.note_seen(snapshot.file)
