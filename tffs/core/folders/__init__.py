"""Real local folders, for tools that know no URLs: copies to read, and staging to write."""

from tffs.core.folders.local_copies import LocalCopies, release_path
from tffs.core.folders.scratch import scratch_folder
from tffs.core.folders.staging import staged
from tffs.core.folders.weights import index_names, replaced_weights, whole_name
