"""Serving `s3://` itself, in the place of s3fs."""

import mimetypes
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec

from tffs.cache.names import Name
from tffs.core import tree
from tffs.core.runtime import log, no_progress
from tffs.core.store import Location
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec import files, made_folders
from tffs.integrations.fsspec.coroutines import in_thread
from tffs.integrations.fsspec.options import refuse_s3_arguments
from tffs.integrations.fsspec.s3_names import VERSION_MARK, S3Names, ask, extras_of
from tffs.plugin import Condition, Stat

_PROTOCOLS = ("s3", "s3a")

_made_buckets: set[Name] = set()


class TffsS3FileSystem(S3Names):
    """Pickles refer to this class by its name."""

    protocol = _PROTOCOLS
    _may_remove_missing = True  # Programs written for s3fs count on a missing key being no error.

    # Files.

    def _open(self, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("version_id"):
            self._require_version_aware(path, "version_id")
        if "r" not in mode:
            if "a" in mode and hasattr(self._locate(path).store.plugin, "extras"):
                kwargs.setdefault("MetadataDirective", "COPY")
            return super()._open(path, mode, *args, **kwargs)
        version_id = None
        if self.version_aware:  # The reader stays on its version, whatever is written later.
            version_id = kwargs.get("version_id") or self.split_path(path)[2]
            version_id = kwargs["version_id"] = version_id or self.info(path).get("VersionId")
        try:
            return self._add_members(super()._open(path, mode, *args, **kwargs), version_id)
        except (FileNotFoundError, PermissionError):
            if self.version_aware or VERSION_MARK not in path:
                raise
        # No key has this name, so it names a version.
        versioned = type(self)(**{**self.storage_options, "version_aware": True})
        return versioned._open(path, mode, *args, **kwargs)

    def _open_version(self, name: str, stat: Stat, version_id: str | None) -> Any:
        location = self._source(name, {"version_id": version_id})
        return self._add_members(self._open_at(location, name, stat), version_id)

    def _add_members(self, file: Any, version_id: str | None) -> Any:
        name = file.path
        if version_id:
            name = f"{name.partition(VERSION_MARK)[0]}{VERSION_MARK}{version_id}"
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
        return {"ETag": f'"{stat.version}"', "VersionId": files.version_id_of(stat)}

    def mv(self, path1: Any, path2: Any, *args: Any, **kwargs: Any) -> None:
        for path in path1 if isinstance(path1, list | tuple) else [path1]:
            if self.split_path(path)[2]:
                raise path_error(UnsupportedError, str(path), "A version can be copied, not moved")
        super().mv(path1, path2, *args, **kwargs)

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
            extras_of(self._core.locate("s3://"))
        return attributes or None

    def _for_upload(self, source: Location, condition: Condition) -> Condition:
        """Adds the content type that the file's name suggests, unless the caller has chosen one."""
        given = condition.attributes or {}
        defaults = self._core.settings.options.get("s3", {}).get("extra_args") or {}
        guess = mimetypes.guess_type(source.path)[0]
        if guess is None or "ContentType" in given or "ContentType" in defaults:
            return condition
        return Condition(condition.must_be_absent, attributes={**given, "ContentType": guess})

    # Metadata and tags.

    def metadata(self, path: Any, refresh: bool = False, **kwargs: Any) -> dict[str, str]:
        """A file's user metadata as it is now. As in s3fs, `_` in a name is given as `-`."""
        stored = ask("stat", self._source(path, kwargs), "metadata")
        return {name.replace("_", "-"): value for name, value in stored.items()}

    def getxattr(self, path: Any, attr_name: str, **kwargs: Any) -> str | None:
        return self.metadata(path, **kwargs).get(attr_name.replace("_", "-").lower())

    def setxattr(
        self, path: Any, copy_kwargs: Mapping[str, Any] | None = None, **values: str | None
    ) -> None:
        """Change items of metadata, or remove those set to None, by copying the file in place."""
        location, core = self._locate(path), self._core
        stat = location.stat(fresh=True)
        changes = {name.replace("_", "-").lower(): value for name, value in values.items()}
        stored = ask("stat", location, "metadata")
        merged = {name: stored[name] for name in stored if name.replace("_", "-") not in changes}
        merged |= {name: value for name, value in changes.items() if value is not None}
        attributes = self._attributes(path, {**(copy_kwargs or {}), "Metadata": merged})
        condition = Condition(version=stat.version, attributes=attributes)
        core.copier.copy_file(
            core.tasks, tree.FileTransfer(location, stat, location, condition), no_progress
        )

    def get_tags(self, path: Any) -> dict[str, str]:
        tags = self._call("stat", path, "GetObjectTagging").get("TagSet", ())
        return {tag["Key"]: tag["Value"] for tag in tags}

    def put_tags(self, path: Any, tags: Mapping[str, str], mode: str = "o") -> None:
        """Overwrite a file's tags, or in mode "m" merge these into them."""
        if mode not in ("o", "m"):
            raise ValueError(f"mode must be 'o' or 'm', not {mode!r}")
        merged = {**self.get_tags(path), **tags} if mode == "m" else tags
        listed = [{"Key": name, "Value": value} for name, value in merged.items()]
        self._call("write", path, "PutObjectTagging", Tagging={"TagSet": listed})

    # Signed URLs.

    def url(
        self, path: Any, expires: int = 3600, client_method: str = "get_object", **kwargs: Any
    ) -> str:
        """A URL that needs no credentials for `expires` seconds. `kwargs` go to boto3's method."""
        location = self._source(path, {"version_id": kwargs.pop("version_id", None)})
        return str(ask("stat", location, "sign", client_method, int(expires), kwargs))

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> str:
        return self.url(path, expiration, **kwargs)

    # Buckets.

    def mkdir(
        self, path: Any, create_parents: bool = True, *, acl: str | None = None, **kwargs: Any
    ) -> None:
        """If `path` is a missing bucket, make it, with `acl` and in `region_name`."""
        if self.split_path(path)[1]:
            return
        bucket = self._locate(path)
        try:
            if bucket.find() is not None:
                return
        except PermissionError:  # Writing needs no right to list.
            return
        ask("write", bucket, "make_bucket", kwargs.get("region_name"), acl)
        _made_buckets.add(bucket.name)
        log.warning("Made the bucket %s", bucket.path)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """With `exist_ok` this makes no bucket, because fsspec calls it so before every write."""
        if not exist_ok:
            self.mkdir(path)
        super().makedirs(path, exist_ok)

    def rmdir(self, path: Any) -> None:
        """Remove an empty directory, or an empty bucket that this process made."""
        location = self._locate(path)
        if location.name in _made_buckets:
            ask("delete", location, "remove_bucket")
            _made_buckets.discard(location.name)
            made_folders.forget(location)
            return
        super().rmdir(path)
        if not self.split_path(path)[1]:
            log.warning(
                "rmdir leaves the bucket %s, which this process did not make", location.path
            )

    def is_bucket_versioned(self, bucket: Any) -> bool:
        return bool(self._call("stat", bucket, "GetBucketVersioning").get("Status") == "Enabled")

    def make_bucket_versioned(self, bucket: Any, versioned: bool = True) -> None:
        status = {"Status": "Enabled" if versioned else "Suspended"}
        self._call("write", bucket, "PutBucketVersioning", VersioningConfiguration=status)

    def list_multipart_uploads(self, bucket: Any) -> list[dict[str, Any]]:
        """S3's record of each upload that was begun and not ended."""
        pages = self._pages(bucket, "ListMultipartUploads", "UploadIdMarker")
        return [upload for page in pages for upload in page.get("Uploads", ())]

    # s3fs's own async methods.

    _checksum = in_thread("checksum")
    _getxattr = in_thread("getxattr")
    _metadata = in_thread("metadata")
    _object_version_info = in_thread("object_version_info")
    _setxattr = in_thread("setxattr")
    _url = in_thread("url")

    async def set_session(self, *args: Any, **kwargs: Any) -> "_Session":
        """Async programs for s3fs start with this, and close its result at the end."""
        return _Session()


class _Session:
    async def close(self) -> None:
        """The connections belong to a FileSystem that others share, and stay open."""


def register_fsspec(protocol: str) -> None:
    """Make fsspec serve `s3://` (or `s3a://`) with tffs in this process, in the place of s3fs."""
    if protocol not in _PROTOCOLS:
        raise ValueError(
            f"tffs can stand in for 's3' or 's3a', not {protocol!r}. "
            "Every backend is served as tffs://SCHEME/path, with no call"
        )
    fsspec.register_implementation(protocol, TffsS3FileSystem, clobber=True)
