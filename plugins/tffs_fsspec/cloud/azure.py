"""Azure Blob Storage, through the SDK client that adlfs sets up.

The first writer to finish a blob voids the blocks that another has staged for it. The code for a
hierarchical namespace has not run against one.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import (
    ClientAuthenticationError,
    HttpResponseError,
    IncompleteReadError,
    ResourceExistsError,
    ResourceNotFoundError,
    ServiceRequestError,
    ServiceResponseError,
)
from azure.storage.blob import __version__ as sdk_version
from azure.storage.blob.aio import BlobPrefix

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Condition, Page, Stat, path_error, transient
from tffs_fsspec.cloud.client import (
    MARK,
    CloudClient,
    ObjectAddress,
    PartUploader,
    network_error,
    object_stat,
)
from tffs_fsspec.common.errors import status_error
from tffs_fsspec.common.versions import mark_of

# How a blob says that it is a directory: Azure's own way, and that of old versions of adlfs.
_FOLDER_KEYS = ("hdi_isfolder", "is_directory")

_TIMEOUT_OPTIONS = ("timeout", "connection_timeout", "read_timeout")

_URL_START = re.compile(r"^[^:]+://(?:(?:([^/@]+)@)?([^/.]+)\.(?:dfs|blob)\.core\.windows\.net/?)?")

# Sizes and ranges are those of the stored bytes. Older SDKs may refuse this argument.
_SDK = tuple(map(int, sdk_version.split(".")[:2]))
_AS_STORED = {"decompress": False} if _SDK >= (12, 26) else {}

# A blob has at most 50,000 blocks. Doubling their size this often makes that 2.3 TiB.
_FIRST_BLOCK_BYTES = 8 << 20
_BLOCKS_OF_ONE_SIZE = 10_000


class _BlockUploader(PartUploader):
    """A block's id holds the upload's mark, so two writers of one blob cannot mix their blocks."""

    parallel = True

    def __init__(self, address: ObjectAddress, condition: Condition, mark: str) -> None:
        _check_name(address)
        super().__init__(address, condition, mark)
        self._sizes: dict[int, int] = {}
        self._encryption: dict[str, str] = {}
        self._description: dict[str, Any] = {"metadata": {MARK: mark}}

    def size(self, index: int) -> int:
        return _FIRST_BLOCK_BYTES << (index // _BLOCKS_OF_ONE_SIZE)

    async def inherit(self, client: "AzureClient", source: ObjectAddress) -> None:
        blob = client.blob(source)
        found = await blob.get_blob_properties(**client.arguments)
        found.content_settings.content_md5 = None  # An append changes it.
        self._description = {
            "metadata": {**found.metadata, MARK: self._mark},
            "content_settings": found.content_settings,
            "tags": await blob.get_blob_tags(**client.arguments) if found.tag_count else None,
        }
        # A scope belongs to an account, and another container may demand its own.
        if found.encryption_scope and source.bucket == self._address.bucket:
            self._encryption = {"encryption_scope": found.encryption_scope}

    async def send(self, client: "AzureClient", index: int, data: bytes) -> None:
        arguments = {**client.arguments, **self._encryption}
        await client.blob(self._address).stage_block(self._id(index), data, **arguments)
        self._sizes[index] = len(data)

    async def publish(self, client: "AzureClient", whole: bytes | None) -> Stat:
        blob = client.blob(self._address)
        arguments = {**client.arguments, **self._encryption, **self._description}
        if self._condition.must_be_absent:
            arguments["match_condition"] = MatchConditions.IfMissing
        elif self._condition.version is not None:
            arguments |= _if_match(self._condition.version)
        if whole is None:
            size, ids = sum(self._sizes.values()), map(self._id, range(len(self._sizes)))
            reply = await blob.commit_block_list(list(ids), **arguments)
        else:
            size = len(whole)
            reply = await blob.upload_blob(whole, overwrite=True, **arguments)
        return object_stat(size, reply["last_modified"], reply["etag"])

    async def discard(self, client: "AzureClient") -> None:
        """No request deletes staged blocks. Azure drops them at the blob's next write, or later."""

    def _id(self, index: int) -> str:
        return f"{self._mark[:27]}{index:05}"  # All ids of a blob have one length, here adlfs's.


class AzureClient(CloudClient):
    uploader_class = _BlockUploader

    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        self._service = fs.service_client
        self._own_credential = None if options.get("credential") else fs.credential
        timeouts = {name: options[name] for name in _TIMEOUT_OPTIONS if options.get(name)}
        self.arguments: dict[str, Any] = {**timeouts, "retry_total": 0}  # The core retries.

    def blob(self, address: ObjectAddress) -> Any:
        return self._service.get_blob_client(address.bucket, address.key)

    async def open(self) -> None:
        await self._service.__aenter__()

    async def close(self) -> None:
        await self._service.close()
        if self._own_credential is not None:
            await self._own_credential.close()

    async def head(self, address: ObjectAddress) -> tuple[Stat, str | None]:
        blob = await self.blob(address).get_blob_properties(**self.arguments)
        return _describe(blob), blob.metadata.get(MARK)

    async def encryption(self, address: ObjectAddress) -> tuple[Stat, bool]:
        blob = await self.blob(address).get_blob_properties(**self.arguments)
        return _describe(blob), bool(blob.encryption_scope or blob.encryption_key_sha256)

    async def get(self, address: ObjectAddress, start: int, end: int, version: str) -> bytes:
        download = await self.blob(address).download_blob(
            start, end - start, **_AS_STORED, **_if_match(version), **self.arguments
        )
        return bytes(await download.readall())

    async def buckets(self) -> Sequence[str]:
        return [each.name async for each in self._service.list_containers(**self.arguments)]

    async def list(
        self, start: ObjectAddress, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        container = self._service.get_container_client(start.bucket)
        listing = container.list_blobs if flat else container.walk_blobs
        pages = listing(start.key, ["metadata"], results_per_page=limit, **self.arguments)
        pages = pages.by_page(token)
        entries = [(blob.name, _describe(blob)) async for blob in await anext(pages)]
        return Page(entries, pages.continuation_token)

    async def delete(self, address: ObjectAddress) -> None:
        _check_name(address)
        await self.blob(address).delete_blob(**self.arguments)

    async def make_directory(self, address: ObjectAddress) -> None:
        """With a hierarchical namespace, this blob becomes a real directory."""
        _check_name(address)
        try:
            metadata = {_FOLDER_KEYS[0]: "true"}
            await self.blob(address).upload_blob(b"", metadata=metadata, **self.arguments)
        except ResourceExistsError:
            if not (await self.head(address))[0].is_dir:
                raise path_error(FileExistsError, address.url) from None

    async def remove_directory(self, address: ObjectAddress) -> None:
        marker = address._replace(key=address.key + "/")  # As tools made for S3 write it.
        if marker.key in dict((await self.list(marker, None, flat=True, limit=1)).entries):
            await self.delete(marker)
        with contextlib.suppress(ResourceNotFoundError):
            if (await self.head(address))[0].is_dir and not await self._delete_if_empty(address):
                # It is a real directory, and the core removes those of a tree in any order.
                container = self._service.get_container_client(address.bucket)
                blobs = container.list_blobs(marker.key, ["metadata"], **self.arguments)
                below = [blob.name async for blob in blobs if _describe(blob).is_dir]
                for key in sorted([address.key, *below], reverse=True):
                    await self._delete_if_empty(address._replace(key=key))

    async def _delete_if_empty(self, directory: ObjectAddress) -> bool:
        try:
            await self.delete(directory)
        except HttpResponseError as error:
            if _code_of(error) == "DirectoryIsNotEmpty":
                return False
            if error.status_code != 404:
                raise
        return True

    @staticmethod
    def path_speller(options: Mapping[str, Any]) -> Callable[[str], str]:
        # As in adlfs, these settings win over the account in a URL.
        is_fixed = os.environ.get("AZURE_STORAGE_CONNECTION_STRING") or any(
            map(options.get, ("account_name", "connection_string"))
        )
        usual = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")

        def respell(start: re.Match[str]) -> str:
            container, account = start.groups()
            other = "" if is_fixed or account in (None, usual) else f"@{account}/"
            return f"az://{other}{container + '/' if container else ''}"

        return lambda path: _URL_START.sub(respell, path)

    @staticmethod
    def translate(path: str, error: Exception) -> OSError:
        status = getattr(error, "status_code", None) or 0
        if not isinstance(error, HttpResponseError) or status < 400:
            failure = network_error(path, error)
            if type(failure) is not OSError:
                return failure
            if isinstance(error, ClientAuthenticationError):  # A token could not be fetched.
                return transient(path_error(PermissionError, path, str(error)))
            if isinstance(error, ServiceRequestError | ServiceResponseError | IncompleteReadError):
                return transient(path_error(ConnectionError, path, failure.strerror))
            return failure
        code = _code_of(error)
        if code == "InvalidBlockList":
            cause = "Azure gave the upload up, as another write met it. Write the file again"
            return FileChangedError(errno.EAGAIN, cause, path)
        if code in ("ConditionNotMet", "BlobAlreadyExists", "InvalidRange"):
            return path_error(FileChangedError, path, "The file is not the required version")
        failure = status_error(path, status, code)
        return transient(failure, throttled=True) if code == "ServerBusy" else failure


def _code_of(error: Any) -> str:
    return str(error.response.headers.get("x-ms-error-code", ""))


def _describe(blob: Any) -> Stat:
    if isinstance(blob, BlobPrefix):
        return DIRECTORY
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if blob.name.endswith("/"):
        return replace(DIRECTORY, size=blob.size)  # A marker may hold bytes to lose.
    if not blob.size and any(marks.get(name) == "true" for name in _FOLDER_KEYS):
        return DIRECTORY
    return object_stat(blob.size, blob.last_modified, blob.etag)


def _if_match(version: str) -> dict[str, Any]:
    return {"etag": f'"{mark_of(version)}"', "match_condition": MatchConditions.IfNotModified}


def _check_name(address: ObjectAddress) -> None:
    if "\\" in address.key or {".", ".."} & set(address.key.split("/")):
        cause = "Azure takes a name with a backslash, or a part that is . or .., for another name"
        raise OSError(errno.EINVAL, cause, address.url)
