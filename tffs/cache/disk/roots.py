"""Which folder the disk tier takes in the user's directory, which may hold other things too."""

import contextlib
import fcntl
import os

from tffs.cache import machine
from tffs.cache.disk.index import remove_index

# Releases share no folder unless they agree on all of it: entries, locks and the index's tables.
_VERSION = 4

# Its entries and copies are the same as ours, so its folder is taken over.
_OLDER_VERSION = 3


def choose_root(directory: str) -> str:
    """One folder for each user. On a network mount, one for each machine too."""
    root, older = (
        os.path.join(directory, f"tffs-v{version}-{os.geteuid()}")
        for version in (_VERSION, _OLDER_VERSION)
    )
    if machine.is_on_network(directory):
        return f"{root}-{_machine_name(root)}"
    if not os.path.lexists(root):
        with contextlib.suppress(OSError):
            _take_over(older, root)
    return root


def _machine_name(root: str) -> str:
    """The host name outlasts a restart, but each container has its own. So the first is kept."""
    link, name = f"{root}.boot-{machine.boot_id()}", os.uname().nodename
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(root), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(name, link)
        name = os.readlink(link)
    return name.replace("/", "_")


def _take_over(older: str, root: str) -> None:
    """Raises if a process has been given paths in the older folder."""
    machine.check_own(older)
    with open(f"{older}/copy-locks", "ab") as locks:
        fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_index(older)
        os.rename(older, root)
