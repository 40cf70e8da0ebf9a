"""`index`."""

import click

from tffs.cli.operands import open_filesystem, store_options
from tffs.cli.output import counted, json_option, print_json, print_lines, shown
from tffs.cli.progress import progress_bar, quiet_option


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--index-dir", metavar="PATH", help="Where to keep it [~/.cache/tffs/index].")
@json_option
@quiet_option
@store_options
def index(paths: tuple[str, ...], index_dir: str | None, as_json: bool, quiet: bool) -> None:
    """Index a dataset's files ahead of time, for IndexedDataset."""
    # These import NumPy, which would slow the start of every command.
    from tffs.datasets.files.pinned import PinnedFiles
    from tffs.datasets.index.store import IndexStore

    files = PinnedFiles(paths, open_filesystem())
    store = IndexStore(files, index_dir, must_store=True)
    missing = store.read()
    with progress_bar(lambda: sum(files.sizes[file] for file in missing), quiet=quiet) as progress:
        store.build(missing, progress)
    count = len(files.paths)
    samples = sum(sum(store.summary(file).segments) for file in range(count))
    directory = store.directory.path
    if as_json:
        totals = {"files": count, "indexed": len(missing), "samples": samples}
        print_json({**totals, "index_dir": directory})
    else:
        found = f"{counted(samples, 'sample')} in {counted(count, 'file')}"
        print_lines([f"{found}, {len(missing)} newly indexed, in {shown(directory)}"])
