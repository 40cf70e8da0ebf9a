"""From a path to a `Checkpoint`, with one reader for each format. Only headers are read."""
