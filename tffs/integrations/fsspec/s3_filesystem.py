"""The filesystem that serves `s3://` in the place of s3fs."""

import mimetypes
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import fsspec
from fsspec.utils import stringify_path, tokenize

from tffs.core import extras
from tffs.core.store import Location
from tffs.core.tree import FileTransfer
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec.coroutines import with_async
from tffs.integrations.fsspec.files.writers import version_id_of
from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.namespace.listing import Info, stat_of
from tffs.integrations.fsspec.options import refuse_s3_arguments
from tffs.integrations.fsspec.s3 import buckets
from tffs.integrations.fsspec.s3.info import LazyInfo, describe
from tffs.integrations.fsspec.s3.versions import MARK, list_versions, locate_version, records_of
from tffs.plugin import DIRECTORY, Condition, Stat

_START = re.compile(r"^(s3a?://)?/*")
_BUCKET = re.compile(r"arn:[^/]+:(?:outpost/[^/]+/)?(?:accesspoint|bucket)/[^/]+|[^/]*")


def register_fsspec(protocol: str) -> None:
    """Make fsspec serve `s3://` (or `s3a://`) with tffs in this process, in the place of s3fs."""
    if protocol not in TffsS3FileSystem.protocol:
        raise ValueError(
            f"tffs can stand in for 's3' or 's3a', not {protocol!r}. "
            "Every backend is served as tffs://SCHEME/path, with no call"
        )
    fsspec.register_implementation(protocol, TffsS3FileSystem, clobber=True)


@with_async("checksum", "getxattr", "metadata", "object_version_info", "setxattr", "url")
class TffsS3FileSystem(TffsFileSystem):
    """Names are `bucket/key`. No pattern, `find`, `walk` or `rm` spans buckets.

    With `version_aware`, `bucket/key?versionId=ID` names a version, which cannot be written, moved
    or removed. Without it, only `open` takes such a name, and only if no key has that name.

    `open`, `pipe`, `put` and `copy` take S3's arguments, such as `ContentType`, `Metadata` and
    `ACL`, which win over `s3_additional_kwargs`. `copy` keeps the headers that it is not given.
    An append keeps them too, and the ACL. Both keep the tags and the KMS key.
    """

    protocol: tuple[str, ...] = ("s3", "s3a")
    _may_remove_missing = True  # Programs written for s3fs count on a missing key being no error.
    _describe = staticmethod(describe)

    def __init__(self, *, version_aware: bool = False, **storage_options: Any) -> None:
        super().__init__(**storage_options)
        self.version_aware = bool(version_aware)

    # Names and arguments.

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _START.sub("", stringify_path(path)).rstrip("/")

    def split_path(self, path: Any) -> tuple[str, str, str | None]:
        """The bucket, the key and the version."""
        name, version_id = self._strip_protocol(path), None
        if self.version_aware:
            name, _, version_id = name.partition(MARK)
        bucket = _BUCKET.findall(name)[0]
        return bucket, name[len(bucket) + 1 :], version_id or None

    def _locate(self, path: Any, /, version_id: str | None = None, **arguments: Any) -> Location:
        name = self._strip_protocol(path)
        refuse_s3_arguments(f"s3://{name}", arguments)
        if version_id or self.version_aware:
            bucket, key, named = self.split_path(name)
            if named and version_id and named != version_id:
                raise ValueError(f"version_id={version_id!r} is not the version in {path!r}")
            if version_id := version_id or named:
                return locate_version(self._core.locate, bucket, key, version_id)
            name = name.removesuffix(MARK)
        return self._core.locate(f"s3://{name}")

    def _attributes(self, path: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        if not arguments:
            return None
        given = {**arguments, **(arguments.get("s3_additional_kwargs") or {})}
        given.pop("s3_additional_kwargs", None)
        given.setdefault("ACL", given.pop("acl", None) or None)
        attributes = {name: given.pop(name) for name in list(given) if name[0].isupper()}
        attributes = {name: value for name, value in attributes.items() if value is not None}
        refuse_s3_arguments(str(path), given)
        if attributes:
            extras.require(self._locate(""))
        return attributes or None

    def _upload_condition(self, source: Location, condition: Condition) -> Condition:
        """Add the content type that the file's name suggests, unless the caller has chosen one."""
        given = condition.attributes or {}
        defaults = self._core.settings.options.get("s3", {}).get("extra_args") or {}
        guess = mimetypes.guess_type(source.path)[0]
        if guess is None or "ContentType" in given or "ContentType" in defaults:
            return condition
        return Condition(condition.must_be_absent, attributes={**given, "ContentType": guess})

    def _require_version_aware(self, path: Any, argument: str) -> None:
        if not self.version_aware:
            raise ValueError(f"{argument} needs the storage option version_aware=True: {path!r}")

    # Stats and listings. The empty name is the directory that holds the buckets.

    def _find_stat(self, path: Any, version_id: str | None = None) -> Stat | None:
        return super()._find_stat(path, version_id) if self._strip_protocol(path) else DIRECTORY

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        """Has s3fs's keys. After a listing, `ContentType` and `VersionId` are fetched on use."""
        name = self._strip_protocol(path)
        if not name:
            return describe(name, DIRECTORY)
        if kwargs.get("version_id"):
            self._require_version_aware(path, "version_id")
        if self.version_aware:
            name = name.partition(MARK)[0]
        location = self._locate(path, **kwargs)
        stat = stat_of(location, fresh=refresh)
        if stat.is_dir or "ContentType" in (stat.attributes or ()):
            return describe(name, stat)
        info = LazyInfo(describe(name, stat))
        info.fetch = lambda: describe(name, location.stat(fresh=True))
        return info

    def checksum(self, path: Any, refresh: bool = False) -> int:
        """A hash of the name, size, ETag and time, which a listing and a stat agree on."""
        info = self.info(path, refresh)
        return int(tokenize(info["name"], info["size"], info.get("ETag"), info.get("mtime")), 16)

    def ukey(self, path: Any) -> str:
        return f"{self.checksum(path):x}"

    def ls(
        self,
        path: Any,
        detail: bool = False,
        refresh: bool = False,
        versions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """The names in a directory, or at the top the buckets. `versions` adds the old files."""
        if versions:
            self._require_version_aware(path, "versions")
        bucket, key, _ = self.split_path(path)
        found: dict[str, Info] = {}
        if bucket and (versions or (detail and self.version_aware)):
            found = list_versions(self._locate(bucket), key, old=versions)
        if not found:
            return super().ls(path, detail, **kwargs)
        if not versions:
            found = {info["name"]: info for info in super().ls(path, detail=True)} | found
        return [found[name] for name in sorted(found)] if detail else sorted(found)

    def walk(self, path: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any, Any]]:
        if not self._strip_protocol(path):
            raise ValueError("A walk needs a bucket, as in s3://bucket")
        return super().walk(path, *args, **kwargs)

    def object_version_info(self, path: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """S3's record of each version of a file, newest first, or of the files in a directory."""
        self._require_version_aware(path, "object_version_info")
        bucket, key, _ = self.split_path(path)
        return records_of(self._locate(bucket), key)

    # Files.

    def _open(self, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("version_id"):
            self._require_version_aware(path, "version_id")
        if "r" not in mode:
            return super()._open(path, mode, *args, **kwargs)
        version_id = None
        if self.version_aware:  # The reader stays on its version, whatever is written later.
            version_id = kwargs.get("version_id") or self.split_path(path)[2]
            version_id = kwargs["version_id"] = version_id or self.info(path).get("VersionId")
        try:
            return self._add_s3_members(super()._open(path, mode, *args, **kwargs), version_id)
        except (FileNotFoundError, PermissionError):
            if self.version_aware or MARK not in path:
                raise
        # No key has this name, so it names a version.
        versioned = type(self)(**{**self.storage_options, "version_aware": True})
        return versioned._open(path, mode, *args, **kwargs)

    def _reopen(self, name: str, stat: Stat, position: int, version_id: str | None) -> Any:
        return self._add_s3_members(super()._reopen(name, stat, position, version_id), version_id)

    def _add_s3_members(self, file: Any, version_id: str | None) -> Any:
        name = f"{file.path.partition(MARK)[0]}{MARK}{version_id}" if version_id else file.path
        file.version_id = version_id
        file.metadata, file.getxattr = partial(self.metadata, name), partial(self.getxattr, name)
        file.url, file.setxattr = partial(self.url, name), partial(self.setxattr, file.path)
        return file

    def pipe_file(
        self, path: Any, value: Any = None, mode: str = "overwrite", data: Any = None, **kwargs: Any
    ) -> dict[str, Any] | None:
        """Returns the new file's `ETag` and `VersionId`. `data` is s3fs's name for `value`."""
        stat = self._write(path, data if value is None else value, mode, kwargs)
        if stat is None:
            return None
        return {"ETag": f'"{stat.version}"', "VersionId": version_id_of(stat)}

    def mv(self, path1: Any, path2: Any, *args: Any, **kwargs: Any) -> None:
        for path in path1 if isinstance(path1, list | tuple) else [path1]:
            if self.split_path(path)[2]:
                raise path_error(UnsupportedError, str(path), "A version can be copied, not moved")
        super().mv(path1, path2, *args, **kwargs)

    def url(
        self, path: Any, expires: int = 3600, client_method: str = "get_object", **kwargs: Any
    ) -> str:
        """A URL that needs no credentials for `expires` seconds, which may be up to 7 days.

        Its signature is of version 4. `kwargs` go to boto3's `client_method`.
        """
        location = self._locate(path, kwargs.pop("version_id", None))
        return str(extras.send("stat", location, "sign", client_method, int(expires), kwargs))

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> str:
        return self.url(path, expiration, **kwargs)

    # Metadata and tags.

    def metadata(self, path: Any, refresh: bool = False, **kwargs: Any) -> dict[str, str]:
        """A file's user metadata, from the store. As in s3fs, `_` in a name is given as `-`."""
        stored = extras.send("stat", self._locate(path, **kwargs), "metadata")
        return {name.replace("_", "-"): value for name, value in stored.items()}

    def getxattr(self, path: Any, attr_name: str, **kwargs: Any) -> str | None:
        return self.metadata(path, **kwargs).get(attr_name.replace("_", "-").lower())

    def setxattr(
        self, path: Any, copy_kwargs: Mapping[str, Any] | None = None, **values: str | None
    ) -> None:
        """Change items of metadata, or remove those set to None, by copying the file in place.

        The copy keeps the content headers, the tags, the ACL and the KMS key.
        """
        location, core = self._locate(path), self._core
        stat = location.stat(fresh=True)
        changes = {name.replace("_", "-").lower(): value for name, value in values.items()}
        stored = extras.send("stat", location, "metadata")
        merged = {name: stored[name] for name in stored if name.replace("_", "-") not in changes}
        merged |= {name: value for name, value in changes.items() if value is not None}
        attributes = self._attributes(path, {**(copy_kwargs or {}), "Metadata": merged})
        condition = Condition(version=stat.version, attributes=attributes)
        core.copier.copy_file(core.tasks, FileTransfer(location, stat, location, condition))

    def get_tags(self, path: Any) -> dict[str, str]:
        tags = extras.call("stat", self._locate(path), "GetObjectTagging").get("TagSet", ())
        return {tag["Key"]: tag["Value"] for tag in tags}

    def put_tags(self, path: Any, tags: Mapping[str, str], mode: str = "o") -> None:
        """Overwrite a file's tags, or in mode "m" merge these into them."""
        if mode not in ("o", "m"):
            raise ValueError(f"mode must be 'o' or 'm', not {mode!r}")
        merged = {**self.get_tags(path), **tags} if mode == "m" else tags
        listed = [{"Key": name, "Value": value} for name, value in merged.items()]
        extras.call("write", self._locate(path), "PutObjectTagging", Tagging={"TagSet": listed})

    # Buckets.

    def mkdir(
        self, path: Any, create_parents: bool = True, *, acl: str | None = None, **kwargs: Any
    ) -> None:
        """If `path` is a missing bucket, make it, with `acl` and in `region_name`."""
        if self.split_path(path)[1]:
            super().mkdir(path, create_parents)
        else:
            buckets.make_if_missing(self._locate(path), kwargs.get("region_name"), acl)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """With `exist_ok` this makes no bucket, because fsspec calls it so before every write."""
        if not exist_ok:
            self.mkdir(path)
        super().makedirs(path, exist_ok)

    def rmdir(self, path: Any) -> None:
        """Remove an empty directory, or an empty bucket that this process made."""
        if self.split_path(path)[1]:
            super().rmdir(path)
        else:
            buckets.remove_if_made(self._locate(path))

    def is_bucket_versioned(self, bucket: Any) -> bool:
        reply = extras.call("stat", self._locate(bucket), "GetBucketVersioning")
        return bool(reply.get("Status") == "Enabled")

    def make_bucket_versioned(self, bucket: Any, versioned: bool = True) -> None:
        location, status = self._locate(bucket), {"Status": "Enabled" if versioned else "Suspended"}
        extras.call("write", location, "PutBucketVersioning", VersioningConfiguration=status)

    def list_multipart_uploads(self, bucket: Any) -> list[dict[str, Any]]:
        """S3's record of each upload that was begun and not ended."""
        pages = extras.pages(self._locate(bucket), "ListMultipartUploads", "UploadIdMarker")
        return [upload for page in pages for upload in page.get("Uploads", ())]

    async def set_session(self, *args: Any, **kwargs: Any) -> "_UnusedSession":
        """Async programs for s3fs start with this, and close its result at the end."""
        return _UnusedSession()


class _UnusedSession:
    async def close(self) -> None:
        """The connections belong to a FileSystem that others share, and stay open."""
