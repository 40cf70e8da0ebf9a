"""A dataset's files: found from a pattern, pinned at one version each, and read."""
