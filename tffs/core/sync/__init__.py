"""Copying what differs between two trees. Loaded on first use, unlike the other packages."""

from tffs.core.sync.planning import Plan, plan_sync
from tffs.core.sync.running import SyncResult, dry_run_result, run_sync
