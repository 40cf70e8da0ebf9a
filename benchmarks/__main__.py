"""Benchmarks tffs beside other S3 clients."""

import argparse
import signal
import sys
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import stores
from benchmarks.chart import write_chart
from benchmarks.link import SHAPES, TLS_LINKS
from benchmarks.report import format_table, write_json
from benchmarks.rows import load_row, row_names
from benchmarks.runner import run_row
from benchmarks.targets import Status
from benchmarks.venue import Venue


def main() -> int:
    parser = _build_parser()
    arguments = parser.parse_args()
    plan = _plan(parser, arguments)
    if arguments.list:
        for (name, link), contenders in plan.items():
            print(f"{name}, {link}: {load_row(name).title}\n    {' '.join(contenders)}")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up, as on Ctrl-C.
    arguments.output.mkdir(parents=True, exist_ok=True)
    links = "bucket" if arguments.bucket else "+".join(arguments.link)
    stem = f"{'+'.join(arguments.rows) or 'all'}-{links}"
    json_file, chart_file = (arguments.output / f"{stem}.{suffix}" for suffix in ("json", "png"))
    results = []
    for (name, link), contenders in plan.items():
        repeats = arguments.repeats or load_row(name).repeats
        # A venue for each row: MinIO keeps its data in memory, and all rows' data would not fit.
        with _open_venue(arguments, link, load_row(name).uses_store) as venue:
            options = {"extend": not arguments.repeats, "baseline": arguments.baseline}
            results.append(run_row(name, contenders, venue, repeats, **options))
        print(f"\n{format_table(results[-1])}\n", flush=True)
        write_json(results, json_file)
    write_chart(results, chart_file)
    print(f"Results: {json_file} and {chart_file.name}")

    failed = any(result.failures for result in results)
    statuses = {verdict.status for result in results for verdict in result.verdicts}
    return int(failed or (arguments.strict and Status.MISSED in statuses))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(row_names())}")
    add("-c", "--contenders", default="*", help="names or patterns, such as 'tffs*,obstore'")
    add(
        "-n",
        "--repeats",
        type=int,
        help="runs of each contender (default: 5 or 3, and three times that for a close call)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--link",
        nargs="+",
        choices=[*SHAPES, *TLS_LINKS],
        default=["distant"],
        help="how MinIO is reached (default: distant); docs/benchmarks.md describes each",
    )
    where.add_argument(
        "--bucket",
        metavar="s3://BUCKET[/PREFIX]",
        help="use your own bucket, under a fresh prefix that is removed afterwards; "
        "a full run transfers tens of GB",
    )
    add("--endpoint-url", help="the endpoint of --bucket, if your AWS settings do not give it")
    add(
        "--baseline",
        type=lambda path: Path(path).resolve(),
        metavar="CHECKOUT",
        help="let tffs take turns with another checkout of it, and allow it 10%% more time",
    )
    add("--output", type=Path, default=Path(__file__).with_name("results"), metavar="DIRECTORY")
    add("--strict", action="store_true", help="exit with 1 if a target is missed")
    add("--list", action="store_true", help="list the rows and their contenders")
    return parser


def _plan(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> dict[tuple[str, str], list[str]]:
    """The contenders to run, by row and link."""
    if unknown := [name for name in arguments.rows if name not in row_names()]:
        parser.error(f"unknown row {unknown[0]!r}; choose from {', '.join(row_names())}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.baseline and not (arguments.baseline / "benchmarks").is_dir():
        parser.error(f"{arguments.baseline} is not a checkout of tffs")
    if arguments.endpoint_url and not arguments.bucket:
        parser.error("--endpoint-url needs --bucket")

    offered = {
        (name, link): load_row(name).contenders_on(link)
        for name in arguments.rows or row_names()
        for link in arguments.link
    }
    chosen: set[str] = set()
    for pattern in arguments.contenders.split(","):
        matches = {name for row in offered.values() for name in row if fnmatchcase(name, pattern)}
        if not matches:
            parser.error(f"no contender matches {pattern!r}; see --list")
        chosen |= matches
    plan = {row: [name for name in names if name in chosen] for row, names in offered.items()}
    return {row: names for row, names in plan.items() if names}


def _open_venue(
    arguments: argparse.Namespace, link: str, uses_store: bool
) -> AbstractContextManager[Venue]:
    if not uses_store:
        return stores.local_venue()
    if arguments.bucket:
        return stores.bucket_venue(arguments.bucket, arguments.endpoint_url)
    return stores.minio_venue(link)


if __name__ == "__main__":
    sys.exit(main())
