"""Work on many names: listings, patterns, directories, and the copying and moving of trees.

A front end decides what goes where, and says so in a `plan`. `checks` refuses what would lose data,
the `runner` carries the plan out, and the `copier` moves the bytes of each file.
"""

from tffs.core.tree.checks import (
    check_entries,
    check_overlap,
    check_target,
    disk_spelling,
    is_inside,
    is_same,
    pair_error,
    refuse_bytes_in_markers,
    refuse_special_file,
)
from tffs.core.tree.copier import Copier
from tffs.core.tree.directories import (
    make_directory,
    remove_directory,
    remove_file,
    remove_files,
    remove_listed,
    remove_tree,
)
from tffs.core.tree.filters import Filter, Patterns
from tffs.core.tree.globbing import glob, has_magic, iter_glob
from tffs.core.tree.indexes import SHARD_INDEX, covered_files
from tffs.core.tree.listing import (
    LINK,
    REQUESTS_PER_PAGE,
    FlatListing,
    by_directory,
    by_name,
    children,
    descendants,
    find_many,
    is_link,
    list_directory,
    parents,
    walk,
)
from tffs.core.tree.plan import FileTransfer, TransferPlan, check_plan, confusable_names, plan_tree
from tffs.core.tree.runner import copy, rename, require_copied, run_plan
