"""The time for which the `small_files` row holds the GIL."""

from benchmarks.rows._ceilings import ceiling_row

row = ceiling_row("small_files", "obstore", cores=3, floors=["floor-polled", "floor-polled-gil"])
