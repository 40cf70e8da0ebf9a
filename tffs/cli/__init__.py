"""The `tffs` command. See docs/cli.md."""

from tffs.cli.app import main

__all__ = ["main"]
