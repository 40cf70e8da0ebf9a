from tffs.testing.contract import ContractCases
from tffs.testing.files import FileCases
from tffs.testing.names import NameCases
from tffs.testing.shortcuts import ShortcutCases


class ConformanceSuite(ContractCases, ShortcutCases, FileCases, NameCases):
    """Subclass this as `TestSomething`, with a fixture `root` that gives a directory's URL.

    The directory must be empty or missing, and a different one for each test. A second fixture,
    `options`, may give the `options` of the FileSystem.

    The cases call the plugin directly, and then through a FileSystem with and without caches.
    Nothing is skipped: an optional operation must work, or raise UnsupportedError and do nothing.
    The suite writes its own files, so it cannot test a read-only plugin, and it leaves them behind.
    It provokes no network faults, and no long listings.
    """
