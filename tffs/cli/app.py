"""The group of commands, and how every way of ending becomes an exit status."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import click

import tffs
from tffs.cli import (
    browsing,
    cache,
    doctor,
    indexing,
    removal,
    runs,
    simulate,
    sync,
    tensors,
    transfers,
)
from tffs.cli.operands import store_options
from tffs.cli.output import complain, is_closed_pipe, report


class _Stopped(KeyboardInterrupt):
    """A signal other than Ctrl-C, which gets the same clean-up."""


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"warning: {record.getMessage()}")


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt as stop:
            ctx.exit(128 + (stop.args[0] if isinstance(stop, _Stopped) else signal.SIGINT))
        except Exception as error:
            _drop_unwritable_output()
            if is_closed_pipe(error):
                ctx.exit(128 + signal.SIGPIPE)
            report(error)
            ctx.exit(1)


@click.group(
    cls=_Program,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tffs.__version__, message="tffs %(version)s")
@store_options
@click.pass_context
def program(context: click.Context) -> None:
    """Work with files and checkpoints on S3, local disks and any other backend.

    A path is local, or a URL such as s3://bucket/key. Credentials are found as `aws` finds them.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _command in (
    browsing.ls,
    browsing.du,
    browsing.stat,
    browsing.cat,
    transfers.cp,
    transfers.mv,
    removal.rm,
    sync.sync,
    tensors.inspect,
    tensors.verify,
    tensors.convert,
    runs.steps,
    runs.gc,
    indexing.index,
    cache.cache,
    doctor.doctor,
):
    program.add_command(_command)
cache.cache.add_command(simulate.simulate)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if arguments is None:  # The process is ours. Collecting garbage is a fifth of a short command.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    logger, warnings = logging.getLogger("tffs"), _Warnings(logging.WARNING)
    logger.addHandler(warnings)
    try:
        with _cleaning_up_on_signals():
            status = program.main(arguments, prog_name="tffs", standalone_mode=False)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tffs"
        message = error.format_message()
        complain(f"{message}{'' if message[-1] in '.?)' else '.'} See '{command} --help'.")
        return error.exit_code
    except click.ClickException as error:
        complain(error.format_message())
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    finally:
        logger.removeHandler(warnings)
    return int(status or 0)


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise _Stopped(number)

    taken = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is signal.SIG_DFL  # Not under `nohup`.
        and threading.current_thread() is threading.main_thread()
    ]
    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _drop_unwritable_output() -> None:
    """Or Python would try it again at exit, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
