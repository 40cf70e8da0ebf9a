"""`inspect`, `verify` and `convert`."""

import math

import click

import tffs
from tffs.cli.operands import byte_size, is_directory, open_filesystem, store_options
from tffs.cli.output import (
    counted,
    format_size,
    json_option,
    print_json,
    print_lines,
    print_table,
    shown,
)
from tffs.cli.progress import progress_bar, quiet_option
from tffs.core import FileSystem, components_of
from tffs.core.store import join
from tffs.errors import path_error

_step_option = click.option(
    "--step",
    type=click.IntRange(0),
    metavar="N",
    help="The step to take from a run's directory. The default is the latest.",
)


@click.command()
@click.argument("path")
@_step_option
@json_option
@store_options
def inspect(path: str, step: int | None, as_json: bool) -> None:
    """List a checkpoint's tensors, reading only its headers."""
    fs = open_filesystem()
    with tffs.open_tensors(_checkpoint(fs, path, step), fs=fs) as tensors:
        infos = {name: tensors.info(name) for name in tensors}
        metadata = dict(tensors.metadata)
    elements = sum(math.prod(info.shape) for info in infos.values())
    size = sum(info.nbytes for info in infos.values())
    if as_json:
        listed = [
            {
                "name": name,
                "dtype": info.dtype,
                "shape": list(info.shape),
                "size": info.nbytes,
                "problem": info.problem,
            }
            for name, info in infos.items()
        ]
        totals = {"tensors": len(infos), "elements": elements, "size": size}
        print_json({"tensors": listed, "totals": totals, "metadata": metadata})
        return
    rows = [
        (shown(name) or '""', shown(info.dtype), str(list(info.shape)), format_size(info.nbytes))
        for name, info in infos.items()
    ]
    print_table([("NAME", "DTYPE", "SHAPE", "SIZE"), *rows], "<<<>")
    summary = (counted(len(infos), "tensor"), counted(elements, "element"), format_size(size))
    print_lines(["", ", ".join(summary)])
    print_lines(
        shown(f"{name} cannot be loaded: {info.problem}")
        for name, info in infos.items()
        if info.problem
    )


@click.command()
@click.argument("path")
@_step_option
@json_option
@store_options
def verify(path: str, step: int | None, as_json: bool) -> None:
    """Read all of a checkpoint from its store, and check its checksums."""
    fs = open_filesystem()
    result = tffs.verify(_checkpoint(fs, path, step), fs=fs)
    if as_json:
        print_json({"checked": result.checked, "unchecked": result.unchecked})
        return
    if result.checked:
        print_lines(f"Not checked: {shown(name)}" for name in result.unchecked)
    checked = counted(len(result.checked), "tensor")
    print_lines([f"{checked} checked, {len(result.unchecked)} with no checksum to check"])


@click.command()
@click.argument("src")
@click.argument("dst")
@_step_option
@click.option(
    "--max-shard-size",
    type=byte_size,
    metavar="SIZE",
    help="Write shards of at most this size, such as 5GB, and an index.",
)
@click.option(
    "--include", multiple=True, metavar="PATTERN", help="Only tensors whose names match: 'model.*'."
)
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Not those whose names match.")
@click.option(
    "--strip-prefix",
    "prefixes",
    multiple=True,
    metavar="TEXT",
    help="Remove this from the start of the names that have it.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32", "float64"]),
    help="Cast the floating-point tensors.",
)
@click.option(
    "--differing",
    type=click.Choice(["error", "first"]),
    default="error",
    help="With first, take rank 0's copy of a tensor that differed between the ranks that saved.",
)
@quiet_option
@store_options
def convert(
    src: str,
    dst: str,
    step: int | None,
    max_shard_size: int | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    prefixes: tuple[str, ...],
    dtype: str | None,
    differing: str,
    quiet: bool,
) -> None:
    """Rewrite any checkpoint that tffs reads as safetensors, in bounded memory.

    DST is the new file, or a directory to hold model.safetensors.
    """
    from tffs.checkpoints.api.convert import converted  # Other commands need no NumPy.
    from tffs.checkpoints.save.casting import cast_info

    fs = open_filesystem()
    src = _checkpoint(fs, src, step)
    if dst.endswith("/") or is_directory(components_of(fs).locate(dst)):
        dst = join(dst, "model.safetensors")
    if components_of(fs).locate(src).name == components_of(fs).locate(dst).name:
        raise path_error(FileExistsError, dst, "The new file would replace the source")
    with tffs.open_tensors(src, differing=differing, fs=fs) as source:
        tensors = converted(source, include, exclude, prefixes)

        def total() -> int:
            return sum(cast_info(tensors.info(name), dtype).nbytes for name in tensors)

        with progress_bar(total, quiet=quiet) as progress:
            tffs.save_tensors(
                dst,
                tensors,
                dtype=dtype,
                metadata=dict(tensors.metadata) or None,
                max_shard_size=max_shard_size,
                progress=progress,
                fs=fs,
            )


def _checkpoint(fs: FileSystem, path: str, step: int | None) -> str:
    """The path of a step, if `path` is a run's directory."""
    if step is None and not is_directory(components_of(fs).locate(path)):
        return path
    run = tffs.CheckpointManager(path, fs=fs)
    step = max(run.steps(), default=None) if step is None else step
    return path if step is None else run.path(step)
