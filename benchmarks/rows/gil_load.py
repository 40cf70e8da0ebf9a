"""The time for which the `load` row holds the GIL."""

from benchmarks.rows._ceilings import ceiling_row

row = ceiling_row("load", "obstore", cores=16, floors=["floor"])
