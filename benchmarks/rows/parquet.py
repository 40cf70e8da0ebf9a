"""A pyarrow query of two columns of a wide Parquet file: first, and (`-repeated`) once more."""

from collections.abc import Callable
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.row import Contender, Row, Work
from benchmarks.targets import Faster, Within
from benchmarks.venue import Venue

NAME = "wide.parquet"
COLUMNS = 100
ROW_GROUPS = 4
ROWS_PER_GROUP = 65_536
WANTED = ["column_17", "column_71"]


def prepare(venue: Venue) -> None:
    import numpy
    import pyarrow
    import pyarrow.parquet

    values = numpy.random.default_rng(0).random((COLUMNS, ROW_GROUPS * ROWS_PER_GROUP))
    table = pyarrow.table({f"column_{index}": column for index, column in enumerate(values)})
    pyarrow.parquet.write_table(
        table, venue.scratch / NAME, row_group_size=ROWS_PER_GROUP, use_dictionary=False
    )
    fixtures.put_file(venue, NAME)


def query(path: Any, filesystem: Any = None) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path, columns=WANTED, filesystem=filesystem)


row = Row(
    title="Two of a Parquet file's 100 columns",
    prepare=prepare,
    check=lambda table, venue: table.equals(query(venue.scratch / NAME)),
    targets=[
        Within(1, ["s3fs"]),
        Within(1.2, ["pyarrow"]),
        Faster(5, ["s3fs-repeated"], subject="tffs-repeated"),
    ],
)


def through_tffs(venue: Venue) -> tuple[str, Any]:
    import fsspec

    options = {"endpoint_url": venue.endpoint, "verify": venue.ca_file}
    filesystem = fsspec.filesystem("tffs", options={"s3": options})
    filesystem.cat_file(f"s3/{venue.path(clients.WARM_UP)}")
    return f"s3/{venue.path(NAME)}", filesystem


def querying(connect: Callable[[Venue], tuple[str, Any]], *, repeated: bool) -> Contender:
    def set_up(venue: Venue) -> Work:
        query(venue.scratch / NAME)  # Loads pyarrow's modules and starts its threads.
        path, filesystem = connect(venue)
        if repeated:
            query(path, filesystem)
        return lambda: query(path, filesystem)

    return set_up


for name, connect in {
    "tffs": through_tffs,
    "s3fs": lambda venue: (venue.path(NAME), clients.s3fs_filesystem(venue)),
    "s3fs-uncached": lambda venue: (
        venue.path(NAME),
        clients.s3fs_filesystem(venue, default_cache_type="none"),
    ),
    "pyarrow": lambda venue: (venue.path(NAME), clients.pyarrow_filesystem(venue)),
}.items():
    row.contender(name)(querying(connect, repeated=False))
    if name in ("tffs", "s3fs"):
        row.contender(f"{name}-repeated")(querying(connect, repeated=True))
