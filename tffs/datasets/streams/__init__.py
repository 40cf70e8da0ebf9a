"""The streaming datasets, which read their files from start to end and need no index."""
