"""Writers of tar shards and TFRecord files."""
