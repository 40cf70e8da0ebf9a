"""The suite is only worth running if a wrong plugin fails it."""

import dataclasses
import io
import uuid

import pytest

from tffs import FileSystem, UnsupportedError
from tffs.plugin import Condition, Download, Page, Plugin, path_error, register, registry
from tffs.testing import ConformanceSuite
from tffs.testing.base import Ground
from tffs_memory import MemoryPlugin


class Nothing(Plugin):
    contract_version = 1

    def _refuse(self, path, *arguments):
        raise path_error(UnsupportedError, path)

    stat = read = write = list = delete = _refuse


class WrongBytes(MemoryPlugin):
    def read(self, path, offset, length, version):
        return super().read(path, 0, length, version)


class ReadsPastItsRange(MemoryPlugin):
    def read(self, path, offset, length, version):
        return super().read(path, offset, 1 << 30, version)


class EchoesAnyVersion(MemoryPlugin):
    def read(self, path, offset, length, version):
        download = super().read(path, offset, length, version)
        download.stat = dataclasses.replace(download.stat, version=version or download.stat.version)
        return download


class IgnoresConditions(MemoryPlugin):
    def write(self, path, condition, size):
        return super().write(path, Condition(), size)


class ChecksConditionsEarly(MemoryPlugin):
    def write(self, path, condition, size):
        try:
            condition.check(path, self.stat(path))
        except FileNotFoundError:
            condition.check(path, None)
        return super().write(path, Condition(), size)


class PublishesEachPart(MemoryPlugin):
    def write(self, path, condition, size):
        upload = super().write(path, condition, size)
        write = upload.write
        upload.write = lambda index, data: (write(index, data), upload.commit())
        return upload


class ListsWholePaths(MemoryPlugin):
    def list(self, path, prefix, token):
        entries = super().list(path, prefix, token).entries
        return Page([(f"{path}/{name}", stat) for name, stat in entries])


class DeletesByPrefix(MemoryPlugin):
    def delete(self, path):
        super().delete(path)
        super().delete(path + "2")


class RenamesToZeros(MemoryPlugin):
    def rename(self, source, target, condition):
        self.write(target, condition, None).put(memoryview(bytes(self.stat(source).size)))
        self.delete(source)


class ServesMissingFilesEmpty(MemoryPlugin):
    def read(self, path, offset, length, version):
        return Download(self.stat(path.replace("absent", "folder/file")), io.BytesIO())


@pytest.fixture
def run_case(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    def run(plugin, name, **arguments):
        register("faulty", plugin, replace=True)
        case = getattr(ConformanceSuite(), name)
        with FileSystem() as fs:
            given = {"_fs": fs, "_ground": Ground(fs._core.locate(f"faulty://{uuid.uuid4()}"))}
            given |= {"kind": "absent", "mode": "wb", "operation": "copy", **arguments}
            code = case.__code__
            case(*(given[name] for name in code.co_varnames[1 : code.co_argcount]))

    return run


@pytest.mark.parametrize("name", [name for name in dir(ConformanceSuite) if name[:5] == "test_"])
def test_a_plugin_that_implements_nothing_passes_no_case(run_case, name):
    with pytest.raises(UnsupportedError):
        run_case(Nothing, name)


@pytest.mark.parametrize(
    ("plugin", "name"),
    [
        (WrongBytes, "test_read_serves_exactly_its_range"),
        (ReadsPastItsRange, "test_read_serves_exactly_its_range"),
        (EchoesAnyVersion, "test_read_never_passes_new_bytes_off_as_an_old_version"),
        (IgnoresConditions, "test_a_version_condition_refuses_any_other"),
        (IgnoresConditions, "test_one_of_several_racing_writers_wins"),
        (ChecksConditionsEarly, "test_a_condition_is_judged_at_the_commit"),
        (PublishesEachPart, "test_abort_leaves_no_trace"),
        (ListsWholePaths, "test_list_gives_bare_names_one_level_down"),
        (DeletesByPrefix, "test_delete_removes_one_file"),
        (RenamesToZeros, "test_a_file_goes_to_its_new_name"),
        (ServesMissingFilesEmpty, "test_read_refuses_what_is_not_a_file"),
    ],
)
def test_a_fault_fails_the_case_that_is_about_it(run_case, plugin, name):
    run_case(MemoryPlugin, name, operation="rename")
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_case(plugin, name, operation="rename")
