"""The front door: a FileSystem, its settings, and the components that it is built from.

docs/architecture.md lists the packages here, and follows a read and a write through them.
"""

from tffs.core.components import Components
from tffs.core.default import components_of, configure, filesystem_or_default
from tffs.core.filesystem import FileSystem, shared_filesystem
from tffs.core.opening import start_upload
from tffs.core.settings import UNSET, Settings, parse_size, read_settings, user_cache_dir
