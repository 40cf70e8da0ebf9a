"""Who else can reach a folder: other users, and other machines. Only Linux tells of the latter."""

import contextlib
import errno
import functools
import os
import re
import stat
from pathlib import Path

_NETWORK_TYPES = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|ceph|wekafs\w*|panfs|pvfs2|dvs|cifs|smb3|afs|ocfs2|gfs2"
    r"|fuse(?!blk|\.fuse-overlayfs).*"
)


def default_disk_size(free: int, held: int) -> int:
    """Half of the disk's room. That includes what the tier holds, or filling would shrink it."""
    return (free + held) // 2


def make_private(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "Not a directory of this user's own", folder)
    if status.st_mode & 0o077:
        os.chmod(folder, 0o700)


@functools.cache
def boot_id() -> str:
    """The same in all the containers of a machine, and new after each restart."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "unknown"


@functools.cache
def filesystem_type(device: int) -> str:
    """Such as "ext4", for a file's `st_dev`. Empty if it is not known."""
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == wanted:
                return os.fsdecode(fields[fields.index(b"-") + 1])
    return ""


def is_on_network(path: str) -> bool:
    """Whether other machines may use this path too, with locks that this one cannot see."""
    return bool(_NETWORK_TYPES.fullmatch(filesystem_type_at(path)))


def filesystem_type_at(path: str) -> str:
    """Like `filesystem_type`, for a path that need not exist yet."""
    for place in Path(path), *Path(path).parents:
        with contextlib.suppress(OSError):
            return filesystem_type(place.stat().st_dev)
    return ""
