"""The time for which the `stream` row holds the GIL."""

from benchmarks.rows._ceilings import ceiling_row

row = ceiling_row("stream", "s3torchconnector", cores=8, floors=["floor-sockets"])
