"""`tffs.open` and the rest: the methods of FileSystem, on the default one."""

from typing import TYPE_CHECKING

from tffs.core.default import on_default
from tffs.core.filesystem import FileSystem

if TYPE_CHECKING:  # A bound method keeps all of its overloads, and `on_default` only the first.
    open = FileSystem().open
else:
    open = on_default(FileSystem.open)
read_bytes = on_default(FileSystem.read_bytes)
read_into = on_default(FileSystem.read_into)
read_ranges = on_default(FileSystem.read_ranges)
read_many = on_default(FileSystem.read_many)
write_bytes = on_default(FileSystem.write_bytes)
stat = on_default(FileSystem.stat)
exists = on_default(FileSystem.exists)
isdir = on_default(FileSystem.isdir)
isfile = on_default(FileSystem.isfile)
listdir = on_default(FileSystem.listdir)
walk = on_default(FileSystem.walk)
glob = on_default(FileSystem.glob)
mkdir = on_default(FileSystem.mkdir)
makedirs = on_default(FileSystem.makedirs)
remove = on_default(FileSystem.remove)
rmdir = on_default(FileSystem.rmdir)
rmtree = on_default(FileSystem.rmtree)
copy = on_default(FileSystem.copy)
rename = on_default(FileSystem.rename)
sync = on_default(FileSystem.sync)
cached_path = on_default(FileSystem.cached_path)
release_path = on_default(FileSystem.release_path)
staged = on_default(FileSystem.staged)
prefetch = on_default(FileSystem.prefetch)
invalidate = on_default(FileSystem.invalidate)
metrics = on_default(FileSystem.metrics)
