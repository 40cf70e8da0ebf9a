"""Reads from any fsspec filesystem, through its `info`, `ls` and `cat_file`."""
