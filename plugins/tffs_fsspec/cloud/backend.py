"""The contract's operations on a store of buckets and keys, whichever cloud holds it."""

import contextlib
import errno
from collections.abc import Mapping
from typing import Any

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Condition, Download, Page, Stat, Upload, as_directory, path_error
from tffs_fsspec.cloud.client import CloudClient, ObjectAddress
from tffs_fsspec.cloud.pool import ClientPool
from tffs_fsspec.cloud.uploads import CloudUpload
from tffs_fsspec.common.downloads import PieceDownload
from tffs_fsspec.common.versions import stat_in_version
from tffs_fsspec.common.waiter import Waiter

_PAGE_SIZE = 1000


class CloudBackend:
    def __init__(
        self, filesystem_class: Any, client_class: type[CloudClient], options: Mapping[str, Any]
    ) -> None:
        self._class = filesystem_class
        self._clients = ClientPool(filesystem_class, client_class, options)
        self.real_path = client_class.path_speller(options)

    def serves(self, path: str) -> bool:
        """False for two kinds of URL, which only the generic backend reads.

        One names a version. The other is `az:///a/b`, in which `a` may not be meant as the bucket.
        """
        from_url = self._class._get_kwargs_from_urls(path)
        return not (from_url.get("version_aware") or path.partition("://")[2].startswith("/"))

    def stat(self, path: str) -> Stat:
        address = self._parse(path)
        if not address.bucket:
            return DIRECTORY
        bare = address._replace(key=address.key.removesuffix("/"))
        if bare.key and not bare.key.endswith("/"):
            with contextlib.suppress(FileNotFoundError):
                stat, _ = self._clients.run(Waiter(path), lambda client: client.head(bare))
                if stat.is_dir or bare == address:
                    return stat
        page = self._page(address, "", None, flat=True, limit=1)
        while address.key and not page.entries:  # An empty page can have another after it.
            if page.next_token is None:
                raise path_error(FileNotFoundError, path)
            page = self._page(address, "", page.next_token, flat=True, limit=1)
        return DIRECTORY

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        # A known version needs no stat first, since each piece is read on condition of it.
        stat = stat_in_version(version, offset) or self.stat(path)
        if stat.is_dir:
            raise path_error(IsADirectoryError, path)
        address, waiter = self._parse(path), Waiter(path)

        def fetch(start: int, end: int) -> bytes:
            try:
                data = self._clients.run(
                    waiter, lambda it: it.get(address, start, end, stat.version), end - start
                )
            except (FileNotFoundError, FileChangedError) as error:
                cause = "The file changed during the read"
                raise path_error(FileChangedError, path, cause) from error
            if len(data) != end - start:
                cause = f"The store gave {len(data)} bytes for a range of {end - start}"
                raise path_error(OSError, path, cause)
            return data

        return PieceDownload(stat, offset, length, waiter, fetch)

    def may_share(self, path: str, stat: Stat) -> bool:
        """Both clouds describe an object only to those who may read it."""
        address = self._parse(path)
        now, has_own_key = self._clients.run(Waiter(path), lambda it: it.encryption(address))
        return now.version == stat.version and not has_own_key

    def list(self, path: str, prefix: str, token: str | None, *, flat: bool = False) -> Page:
        address = self._parse(path)
        if not address.bucket:
            if flat:  # Otherwise `rmtree` with an empty name in its URL would empty every bucket.
                raise OSError(errno.EINVAL, "The URL names no bucket or container", path)
            names = self._clients.run(Waiter(path), lambda client: client.buckets())
            return Page([(name, DIRECTORY) for name in names])
        page = self._page(address, prefix, token, flat=flat, limit=_PAGE_SIZE)
        top = address.key and as_directory(address.key)
        found = [(key[len(top) :].removesuffix("/"), it) for key, it in page.entries if key != top]
        # Azure may list a directory twice, as a blob and as a prefix.
        return Page([*dict.fromkeys(found)], page.next_token)

    def write(self, path: str, condition: Condition) -> Upload:
        source = condition.inherits_from
        upload = CloudUpload(self._clients, self._file_address(path), condition)
        if source is not None and self.serves(source):
            upload.inherit(self._parse(source))
        return upload

    def delete(self, path: str) -> None:
        address = self._file_address(path)
        with contextlib.suppress(FileNotFoundError):  # An earlier try may have lost its reply.
            self._clients.run(Waiter(path), lambda client: client.delete(address))

    def make_directory(self, path: str) -> None:
        if (address := self._directory_address(path)).key:
            self._clients.run(Waiter(path), lambda client: client.make_directory(address))
        else:
            self.stat(path)  # tffs neither makes nor removes buckets.

    def remove_directory(self, path: str) -> None:
        if (address := self._directory_address(path)).key:
            self._clients.run(Waiter(path), lambda client: client.remove_directory(address))

    def close(self) -> None:
        self._clients.close()

    def _page(
        self, directory: ObjectAddress, prefix: str, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        start = directory._replace(key=(directory.key and as_directory(directory.key)) + prefix)
        return self._clients.run(
            Waiter(directory.url), lambda client: client.list(start, token, flat=flat, limit=limit)
        )

    def _parse(self, path: str) -> ObjectAddress:
        """The filesystem parses only the host, as `container@account`. The rest is literal."""
        scheme, _, rest = path.partition("://")
        host, _, rest = rest.partition("/")
        top = self._class._strip_protocol(f"{scheme}://{host}/")
        bucket, _, key = (top + rest).partition("/")
        return ObjectAddress(path, bucket, key)

    def _file_address(self, path: str) -> ObjectAddress:
        address = self._parse(path)
        if not (address.bucket and address.key):
            raise path_error(IsADirectoryError, path, "Is a bucket")
        return address

    def _directory_address(self, path: str) -> ObjectAddress:
        address = self._parse(path)
        return address._replace(key=address.key.removesuffix("/"))
