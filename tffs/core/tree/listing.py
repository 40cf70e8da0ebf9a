"""Listings: one directory, a whole tree, and `walk`."""

import errno
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Locate, Location, Store, join
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import DIRECTORY, Stat, as_directory

Item = TypeVar("Item")
Step = tuple[str, list[str], list[str]]

# The stat of a symbolic link that is not followed, or that leads nowhere.
LINK = Stat(0, 0, is_dir=False, version="")

# A page of a flat listing costs about as much as this many small requests.
REQUESTS_PER_PAGE = 16
_FEWEST_PAGES = 3


def children(directory: Location, prefix: str = "") -> Iterator[Entry]:
    """What is directly in a directory. Empty, or an error, if there is no such directory."""
    if directory.path.endswith("://"):
        directory.find()  # S3 refuses this, so that no pattern or tree spans all the buckets.
    for entries in directory.store.list(directory.path, prefix):
        yield from entries


def list_directory(directory: Location) -> dict[str, Stat]:
    """A directory's children, as `by_name` gives them. The children of `s3://` are the buckets."""
    entries = [entry for page in directory.store.list(directory.path) for entry in page]
    if not entries and not directory.path.endswith("://"):  # An account may have no buckets.
        require_directory(directory)
    return by_name(entries)


def by_name(entries: Iterable[Entry]) -> dict[str, Stat]:
    """The entries, sorted. A file wins over a directory of the same name."""
    found: dict[str, Stat] = {}
    for name, stat in entries:
        if name not in found or not stat.is_dir:
            found[name] = stat
    found.pop("", None)  # `d//x` gives `d` a child with no name, which would lead back to `d`.
    return dict(sorted(found.items()))


def is_link(location: Location) -> bool:
    """Whether the path is a symbolic link. This makes no request."""
    return location.store.plugin.is_link(location.path)


def require_directory(location: Location) -> None:
    """On an object store, an empty listing does not say whether the directory exists."""
    if Location(location.store, as_directory(location.path)).find() is None:
        bare = Location(location.store, location.path.removesuffix("/"))
        missing = bare.find(fresh=True) is None
        raise path_error(FileNotFoundError if missing else NotADirectoryError, location.path)


def flat_listing(directory: Location, prefix: str = "") -> list[Entry] | None:
    """A whole tree in few requests, or None if the store cannot list that way."""
    listing = directory.store.list(directory.path, prefix, recursive=True)
    try:
        return [entry for entries in listing for entry in entries]
    except UnsupportedError:
        return None


class FlatListing:
    """Tries whether a few flat pages of a tree can take the place of many small requests."""

    def __init__(self, top: Location, prefix: str = "") -> None:
        self.entries: list[Entry] = []
        self.is_complete = False
        self._pages = top.store.list(top.path, prefix, recursive=True)
        self._pages_read = 0.0

    def read_instead_of(self, requests: int) -> bool:
        """Read pages until they have cost as much as `requests`, and return `is_complete`.

        So a try that fails at most doubles the work. A later call goes on from there.
        """
        try:
            while self._pages_read <= max(requests // REQUESTS_PER_PAGE, _FEWEST_PAGES):
                self.entries += next(self._pages)
                self._pages_read += 1
        except StopIteration:
            self.is_complete = True
        except OSError:
            self._pages_read = math.inf  # The small requests will work, or report the error.
        return self.is_complete


def find_many(tasks: TaskGroup, locations: Sequence[Location]) -> list[Stat | None]:
    """`Location.find` for each, from one listing where many lie close together."""
    buckets = defaultdict(list)
    for location in locations:
        if not location.store.plugin.real_directories:
            buckets[location.root()].append(location.path)
    known: dict[Location, Stat | None] = {}
    for root, paths in buckets.items():
        start = os.path.commonprefix(paths)  # noqa: RUF071 (a listing takes any prefix)
        if len(paths) > REQUESTS_PER_PAGE and start.startswith(as_directory(root.path)):
            above, _, prefix = start.rpartition("/")
            top = Location(root.store, above + "/")
            flat = FlatListing(top, prefix)
            if flat.read_instead_of(len(paths)):
                known |= dict.fromkeys(Location(root.store, path) for path in paths)
            for inside, entries in by_directory(flat.entries).items():
                known |= {top.child(inside + name): stat for name, stat in by_name(entries).items()}
    unknown = [location for location in locations if location not in known]
    known |= zip(unknown, tasks.map(Location.find, unknown), strict=True)
    return [known[location] for location in locations]


def descendants(
    tasks: TaskGroup,
    directory: Location,
    prefix: str = "",
    *,
    follow_links: bool = False,
    skip: Callable[[str], bool] = lambda name: False,
) -> list[Entry]:
    """Every file below a directory, and at least its empty directories, by relative name.

    A store that lists one directory at a time does not enter those for which `skip(name)` holds.
    """
    found = flat_listing(directory, prefix)
    if found is not None:
        return found
    plugin = directory.store.plugin

    def look(item: tuple[str, tuple[str, ...]]) -> list[Entry]:
        above = item[0]
        entries = children(directory.child(above), "" if above else prefix)
        return [(above + name, stat) for name, stat in entries]

    found = []
    # Each directory of one depth, with the real paths of those that lead to it.
    level: list[tuple[str, tuple[str, ...]]] = [("", (plugin.real_path(directory.path),))]
    while level:
        below = []
        listed = look_at_each(tasks, directory.store, look, level)
        for (_, route), entries in zip(level, listed, strict=True):
            found += entries
            for name in (name for name, stat in entries if stat.is_dir and not skip(name)):
                path = join(directory.path, name)
                if follow_links:
                    real = plugin.real_path(path + "/")
                    if real in route:
                        raise OSError(errno.ELOOP, "A symbolic link leads round in a loop", path)
                    below.append((name + "/", (*route, real)))
                elif not plugin.is_link(path):
                    below.append((name + "/", ()))
        level = below
    return found


def marker_size(directory: Location) -> int:
    """The bytes in the key `directory/` itself, which only a listing from its parent shows."""
    store, parent = directory.store, directory.parent()
    if parent is None or store.plugin.real_directories:
        return 0
    marker = as_directory(directory.path).removeprefix(parent.path)
    try:
        first_page = store.list_page(parent.path, marker, None, recursive=True)
    except UnsupportedError:
        return 0
    own = (stat for name, stat in first_page.entries if stat.is_dir and name + "/" == marker)
    return next(own, DIRECTORY).size


def look_at_each(
    tasks: TaskGroup, store: Store, look: Callable[[Item], list[Entry]], items: Iterable[Item]
) -> Iterator[list[Entry]]:
    """Listings in order: in parallel, except on a local disk, where threads only slow them."""
    return map(look, items) if store.is_local else tasks.map(look, items)


def walk(
    locate: Locate,
    top: str,
    *,
    topdown: bool,
    onerror: Callable[[OSError], object] | None,
    followlinks: bool,
) -> Iterator[Step]:
    """`os.walk`, from one flat listing where the store has those."""
    root = locate(top)

    def report(error: OSError) -> None:
        # A store that cannot be reached must not pass for an empty one.
        skippable = (FileNotFoundError, NotADirectoryError)
        if onerror is not None:
            onerror(error)
        elif not (isinstance(error, skippable) or root.store.plugin.real_directories):
            raise error

    def look(inside: str) -> tuple[list[str], list[str]]:
        if levels is not None:
            entries = levels.get(inside, [])
        else:
            entries = list(children(root.child(inside) if inside else root))
        if not (inside or entries):
            require_directory(root)
        directories = {name for name, stat in entries if stat.is_dir}
        return sorted(directories), sorted(name for name, stat in entries if not stat.is_dir)

    try:
        flat = flat_listing(root)
    except OSError as error:
        report(error)
        return
    levels = None if flat is None else by_directory(flat)
    pending: list[str | Step] = [""]
    while pending:
        inside = pending.pop()
        if not isinstance(inside, str):
            yield inside
            continue
        try:
            directories, files = look(inside)
        except OSError as error:
            report(error)
            continue
        # `d//x` implies a directory with no name. Walk it, but do not show it.
        unnamed = [""] if "" in directories else []
        step = (_shown(top, inside), directories := directories[len(unnamed) :], files)
        if topdown:
            yield step
        else:
            pending.append(step)
        for name in reversed(unnamed + directories):
            if followlinks or not is_link(root.child(inside + name)):
                pending.append(f"{inside}{name}/")


def _shown(top: str, inside: str) -> str:
    """The path of a directory in a walk, such that joining a name to it gives that name's path."""
    if not inside:
        return top
    path = join(top, inside)
    return path if path.endswith("//") else path[:-1]


def parents(names: Iterable[str]) -> set[str]:
    """The directories above relative names, each with a last slash: `a/` and `a/b/` for `a/b/c`."""
    found: set[str] = set()
    for name in names:
        while (name := name[: name.rfind("/", 0, -1) + 1]) and name not in found:
            found.add(name)
    return found


def by_directory(flat: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The children of each directory of a flat listing, keyed "" for the top and "a/b/" below."""
    levels: dict[str, list[Entry]] = {"": []}
    for name, stat in flat:
        above, slash, leaf = (name + "/" if stat.is_dir else name).rpartition("/")
        inside = above + slash
        if inside not in levels:
            parent = ""
            for part in above.split("/"):
                if (child := f"{parent}{part}/") not in levels:
                    levels[parent].append((part, DIRECTORY))
                    levels[child] = []
                parent = child
        if not stat.is_dir:
            levels[inside].append((leaf, stat))
    return levels
