"""The contract's operations on a store of buckets and keys, whichever cloud holds it."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Condition, Download, Page, Stat, Upload, as_directory, path_error
from tffs_fsspec.backend import PATIENCE_FACTOR, PIECE_BYTES
from tffs_fsspec.clients import Address, Client, Clients
from tffs_fsspec.versions import size_of
from tffs_fsspec.waiting import Patience, Pieces

Result = TypeVar("Result")

_PAGE_SIZE = 1000


class ObjectStore:
    def __init__(self, backend: Any, kind: type[Client], options: Mapping[str, Any]) -> None:
        self._backend = backend
        self._clients = Clients(backend, kind, options)

    def serves(self, path: str) -> bool:
        """False for URLs that the backend itself reads, and that cannot be changed.

        One names a version. The other is `az:///a/b`, in which `a` may not be meant as the bucket.
        """
        from_url = self._backend._get_kwargs_from_urls(path)
        return not (from_url.get("version_aware") or path.partition("://")[2].startswith("/"))

    def stat(self, path: str) -> Stat:
        address = self._parse(path)
        if not address.bucket:
            return DIRECTORY
        bare = address._replace(key=address.key.removesuffix("/"))
        if bare.key and not bare.key.endswith("/"):
            with contextlib.suppress(FileNotFoundError):
                stat, _ = _run(self._clients, path, lambda client: client.head(bare))
                if stat.is_dir or bare == address:
                    return stat
        page = self._page(address, "", None, flat=True, limit=1)
        while address.key and not page.entries:  # An empty page can have another after it.
            if page.next_token is None:
                raise path_error(FileNotFoundError, path)
            page = self._page(address, "", page.next_token, flat=True, limit=1)
        return DIRECTORY

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        if version is not None and offset < (size := size_of(version)):
            stat = Stat(size, 0, False, version)  # Each range is asked for on condition of it.
        elif (stat := self.stat(path)).is_dir:
            raise path_error(IsADirectoryError, path)
        return _Ranges(self._clients, self._parse(path), stat, offset, length)

    def list(self, path: str, prefix: str, token: str | None, *, flat: bool) -> Page:
        address = self._parse(path)
        if not address.bucket:
            if flat:  # Or `rmtree` with an empty name in its URL would empty every bucket.
                raise OSError(errno.EINVAL, "The URL names no bucket or container", path)
            names = _run(self._clients, path, lambda client: client.buckets())
            return Page([(name, DIRECTORY) for name in names])
        page = self._page(address, prefix, token, flat=flat, limit=_PAGE_SIZE)
        top = address.key and as_directory(address.key)
        found = [(key[len(top) :].removesuffix("/"), it) for key, it in page.entries if key != top]
        # Azure may list a directory twice, as a blob and as a prefix.
        return Page([*dict.fromkeys(found)], page.next_token)

    def write(self, path: str, condition: Condition) -> Upload:
        return _Upload(self._clients, self._file_address(path), condition)

    def delete(self, path: str) -> None:
        address = self._file_address(path)
        with contextlib.suppress(FileNotFoundError):  # An earlier try may have lost its reply.
            _run(self._clients, path, lambda client: client.delete(address))

    def make_directory(self, path: str) -> None:
        if (address := self._directory_address(path)).key:
            _run(self._clients, path, lambda client: client.make_directory(address))
        else:
            self.stat(path)  # tffs neither makes nor removes buckets.

    def remove_directory(self, path: str) -> None:
        if (address := self._directory_address(path)).key:
            _run(self._clients, path, lambda client: client.remove_directory(address))

    def close(self) -> None:
        self._clients.close()

    def _page(
        self, directory: Address, prefix: str, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        start = directory._replace(key=(directory.key and as_directory(directory.key)) + prefix)
        return _run(
            self._clients,
            directory.url,
            lambda client: client.list(start, token, flat=flat, limit=limit),
        )

    def _parse(self, path: str) -> Address:
        """The backend reads only the host, as `container@account`, and the rest stays literal."""
        scheme, _, rest = path.partition("://")
        host, _, rest = rest.partition("/")
        bucket, _, key = (self._backend._strip_protocol(f"{scheme}://{host}/") + rest).partition(
            "/"
        )
        return Address(path, bucket, key)

    def _file_address(self, path: str) -> Address:
        address = self._parse(path)
        if not (address.bucket and address.key):
            raise path_error(IsADirectoryError, path, "Is a bucket")
        return address

    def _directory_address(self, path: str) -> Address:
        address = self._parse(path)
        return address._replace(key=address.key.removesuffix("/"))


class _Ranges(Pieces):
    def __init__(
        self, clients: Clients, address: Address, stat: Stat, offset: int, length: int
    ) -> None:
        super().__init__(stat, offset, length, Patience(address.url, PATIENCE_FACTOR))
        self._clients = clients
        self._address = address

    def _next_piece(self) -> bytes:
        address, start = self._address, self._position
        end = min(start + PIECE_BYTES, self._end)
        try:
            data = self._clients.run(
                self._patience,
                lambda client: client.get(address, start, end, self.stat.version),
                end - start,
            )
        except (FileNotFoundError, FileChangedError) as error:
            cause = "The file changed during the read"
            raise path_error(FileChangedError, address.url, cause) from error
        if len(data) != end - start:
            cause = f"The store gave {len(data)} bytes for a range of {end - start}"
            raise path_error(OSError, address.url, cause)
        return data


class _Upload(Upload):
    """Parts are copied, because a request that was cancelled may still be sending them."""

    def __init__(self, clients: Clients, address: Address, condition: Condition) -> None:
        self._clients = clients
        self._address = address
        self._condition = condition
        self._mark = os.urandom(16).hex()
        self._parts = clients.kind.parts(address, condition, self._mark)
        self.parallel = self._parts.parallel

    def part_size(self, index: int) -> int:
        return self._parts.size(index)

    def write(self, index: int, data: memoryview) -> None:
        if index == 0 and self._condition.version is not None:
            self._check_target()
        part = bytes(data)
        try:
            self._run(lambda client: self._parts.send(client, index, part), len(part))
        except FileChangedError as error:  # GCS judges a condition at the start as well.
            self._after_conflict(error)

    def commit(self) -> Stat:
        return self._publish(None)

    def put(self, data: memoryview) -> Stat:
        return self._publish(bytes(data))

    def abort(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run(self._parts.discard)

    def _publish(self, whole: bytes | None) -> Stat:
        # A version that the store never gave must not be sent as a condition: it might hold.
        if self._condition.version is not None and (landed := self._check_target()):
            return landed
        size = len(whole) if whole is not None else 0
        try:
            return self._run(lambda client: self._parts.publish(client, whole), size)
        except (FileChangedError, FileNotFoundError) as error:
            return self._after_conflict(error)

    def _after_conflict(self, error: OSError) -> Stat:
        """An earlier try may have landed and lost its reply, so look before reporting failure."""
        with contextlib.suppress(PermissionError):  # A writer need not be allowed to read.
            if landed := self._check_target():
                return landed
        if self._condition.must_be_absent and error.errno == errno.ESTALE:
            raise path_error(FileExistsError, self._address.url) from error
        raise error

    def _check_target(self) -> Stat | None:
        """Raise unless the condition holds, or return the stat of what this upload wrote."""
        try:
            stat, mark = self._run(lambda client: client.head(self._address))
        except FileNotFoundError:
            stat, mark = None, None
        if mark == self._mark:
            return stat
        self._condition.check(self._address.url, stat)
        return None

    def _run(self, work: Callable[[Client], Awaitable[Result]], size: int = 0) -> Result:
        return _run(self._clients, self._address.url, work, size)


def _run(
    clients: Clients, path: str, work: Callable[[Client], Awaitable[Result]], size: int = 0
) -> Result:
    return clients.run(Patience(path, PATIENCE_FACTOR), work, size)
