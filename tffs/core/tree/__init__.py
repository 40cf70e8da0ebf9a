"""Work on many names: listings, patterns, directories, copies and renames."""

from tffs.core.tree.checks import (
    ambiguous_names,
    check_entries,
    check_target,
    refuse_bytes_in_markers,
    refuse_overlap,
    refuse_special_file,
)
from tffs.core.tree.copying import Copier
from tffs.core.tree.directories import (
    make_directory,
    remove_directories,
    remove_directory,
    remove_file,
    remove_files,
    remove_listed,
    remove_tree,
)
from tffs.core.tree.filters import Filter, Patterns
from tffs.core.tree.globbing import glob, has_magic, iter_glob
from tffs.core.tree.listing import (
    REQUESTS_PER_PAGE,
    FlatListing,
    by_directory,
    by_name,
    children,
    descendants,
    find_many,
    list_directory,
    walk,
)
