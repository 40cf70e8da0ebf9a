"""The time for which the `write` row holds the GIL."""

from benchmarks.rows._ceilings import ceiling_row

row = ceiling_row("write", "obstore", cores=12, floors=["floor", "tffs-views"])
