"""`tffs sync`, s5cmd and rclone on many small files."""

from benchmarks.rows import _sync

row = _sync.copying_row("Syncing 2,000 files of 32 KiB", _sync.put_small_files)
