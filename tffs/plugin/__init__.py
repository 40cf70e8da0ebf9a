"""What a backend implements, and how tffs finds it. See docs/plugins.md."""

from tffs._interpreter.forks import hold_forks
from tffs._interpreter.signals import hold_signals
from tffs._interpreter.signals import raised_by_handler as raised_by_handler
from tffs.errors import path_error
from tffs.plugin.attempts import current_attempt, transient
from tffs.plugin.contract import CONTRACT_VERSION, Plugin, as_directory
from tffs.plugin.registry import register, schemes
from tffs.plugin.transfers import Condition, Download, SentRead, Upload
from tffs.plugin.values import DIRECTORY, FileChecksum, Page, Stat

__all__ = [
    "CONTRACT_VERSION",
    "DIRECTORY",
    "Condition",
    "Download",
    "FileChecksum",
    "Page",
    "Plugin",
    "SentRead",
    "Stat",
    "Upload",
    "as_directory",
    "current_attempt",
    "hold_forks",
    "hold_signals",
    "path_error",
    "register",
    "schemes",
    "transient",
]
