"""`sync`: compares two trees, and has the tree runner copy what differs. Loaded on first use."""

from tffs.core.sync.plan import plan_sync
from tffs.core.sync.run import SyncResult, dry_run_result, run_sync
