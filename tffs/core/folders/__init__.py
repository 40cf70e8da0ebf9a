"""Real local folders, for tools that know no URLs: copies to read, and staging to write."""

from tffs.core.folders.local_copies import LocalCopies, release_path
from tffs.core.folders.staging import staged
