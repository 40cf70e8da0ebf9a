"""The local folders of `staged`, and how those of killed processes are reclaimed.

While a folder is in use, a marker beside it is locked. A folder that is kept has no marker.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator

from tffs.cache import machine

_PREFIX = "tffs-staged-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A new folder. If the process dies inside the block, a later one removes it."""
    top, process = tempfile.gettempdir(), os.getpid()
    for name in glob.glob(f".{_PREFIX}*", root_dir=top):
        with contextlib.suppress(OSError):
            _reclaim(f"{top}/{name}", f"{top}/{name[1:]}")
    folder = tempfile.mkdtemp(prefix=_PREFIX)
    with open(f"{top}/.{os.path.basename(folder)}", "xb", buffering=0) as marker:
        try:
            with contextlib.suppress(OSError):  # With no lock it stays empty, and is passed over.
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                marker.write(machine.boot_id().encode())
            yield folder
        finally:
            if os.getpid() == process:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(marker.name)


def _reclaim(path: str, folder: str) -> None:
    if os.lstat(path).st_uid != os.geteuid():
        return
    with open(path, "r+b") as marker:
        boot = marker.read()
        # Another machine's lock may not show here.
        if boot == machine.boot_id().encode() or (boot and not machine.is_on_network(path)):
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.exists(path):  # Or its owner has just failed, and kept the folder.
                shutil.rmtree(folder, ignore_errors=True)
                os.unlink(path)
