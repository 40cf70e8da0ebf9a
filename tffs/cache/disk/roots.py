"""Which folder the disk tier takes in the user's directory, which may hold other things too."""

import contextlib
import os

from tffs.cache import machine

# Releases share no folder unless they agree on all of it: entries, locks and the index's tables.
_VERSION = 3


def choose_root(directory: str) -> str:
    """One folder for each user. On a network mount, one for each machine too."""
    root = os.path.join(directory, f"tffs-v{_VERSION}-{os.geteuid()}")
    return f"{root}-{_machine_name(root)}" if machine.is_on_network(directory) else root


def _machine_name(root: str) -> str:
    """The host name outlasts a restart, but each container has its own. So the first is kept."""
    link, name = f"{root}.boot-{machine.boot_id()}", os.uname().nodename
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(root), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(name, link)
        name = os.readlink(link)
    return name.replace("/", "_")
