"""From fsspec's storage options, s3fs's among them, to a FileSystem.

An error names an option but never shows its value, which may be a secret.
"""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from tffs.core import UNSET, FileSystem, Settings, read_settings, shared_filesystem
from tffs.errors import UnsupportedError, path_error

_SETTINGS = [setting.name for setting in fields(Settings) if setting.name != "options"]

_S3FS_NAMES = {
    "anon": "anonymous",
    "endpoint_url": "endpoint_url",
    "key": "aws_access_key_id",
    "password": "aws_secret_access_key",
    "profile": "profile_name",
    "requester_pays": "requester_pays",
    "s3_additional_kwargs": "extra_args",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "username": "aws_access_key_id",
}
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_CLIENT_ARGUMENTS = (*_KEYS, "endpoint_url", "region_name", "verify")
_REFUSED_IF_SET = ("fixed_upload_size", "session", "version_aware")

# These tune machinery that tffs replaces, and change no result.
_TUNING = {
    "asynchronous",
    "batch_size",
    "cache_regions",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "local_expiry_check",
    "loop",
    "max_concurrency",
    "max_paths",
    "use_listings_cache",
}

# Passing one of these on would force the slower boto3 transport, for nothing.
_CONFIG_TUNING = {
    "connect_timeout",
    "connector_args",
    "max_pool_connections",
    "read_timeout",
    "retries",
    "tcp_keepalive",
}
_CONFIG_IN_EFFECT = {
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "signature_version": "s3v4",
}

_PER_CALL_S3FS_ARGUMENTS = ("acl", "requester_pays", "s3_additional_kwargs", "version_id")


def filesystem_for(storage_options: Mapping[str, Any]) -> FileSystem | None:
    """The process's one FileSystem with these options, or None if they set nothing.

    Of the FileSystems that nothing refers to any more, the latest three keep their caches.
    """
    given = dict(storage_options)
    settings = {name: given.pop(name, UNSET) for name in _SETTINGS}
    options = dict(read_settings(given.pop("options", None)).options)
    if s3 := _s3_options(given):
        options["s3"] = _joined(options.get("s3", {}), s3)
    if not options and all(value is UNSET for value in settings.values()):
        return None
    return shared_filesystem(read_settings(options, **settings))


def refuse_s3_arguments(path: str, arguments: Mapping[str, Any]) -> None:
    """Raise for an ACL, a version or the like. Other unknown arguments are ignored, as usual."""
    for name, value in arguments.items():
        if value and (name in _PER_CALL_S3FS_ARGUMENTS or name[0].isupper()):
            cause = f"tffs cannot honour {name}= on a single call"
            if name != "version_id":
                cause += "; give it in the storage options (s3_additional_kwargs, requester_pays)"
            raise path_error(UnsupportedError, path, cause)


def _s3_options(given: dict[str, Any]) -> dict[str, Any]:
    client = dict(given.pop("client_kwargs", None) or {})
    use_ssl = client.pop("use_ssl", given.pop("use_ssl", True))
    options = _from_config(dict(given.pop("config_kwargs", None) or {}))
    refused = [f"client_kwargs[{name!r}]" for name in client if name not in _CLIENT_ARGUMENTS]
    options |= {name: value for name, value in client.items() if value is not None}
    for name, value in given.items():
        if name in _S3FS_NAMES:
            if value:
                is_flag = name in ("anon", "requester_pays")
                options = _joined(options, {_S3FS_NAMES[name]: True if is_flag else value})
        elif name not in _TUNING and (value or name not in _REFUSED_IF_SET):
            refused.append(name)
    # As in botocore, the scheme of an endpoint decides.
    variables = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
    if not (use_ssl or "endpoint_url" in options or any(map(os.environ.get, variables))):
        refused.append("use_ssl=False without an endpoint_url")
    if refused:
        raise ValueError(f"tffs cannot honour these storage options: {', '.join(refused)}")
    if options.get("anonymous"):
        return {name: value for name, value in options.items() if name not in _KEYS}
    return options


def _from_config(config: dict[str, Any]) -> dict[str, Any]:
    """The S3 options for `config_kwargs`. Most, such as `proxies`, need the boto3 transport."""
    options: dict[str, Any] = {}
    if region := config.pop("region_name", None):
        options["region_name"] = region
    if type(config.get("signature_version")).__name__ == "UNSIGNED":
        del config["signature_version"]
        options["anonymous"] = True
    needed = {
        name: value
        for name, value in config.items()
        if name not in _CONFIG_TUNING and value not in (None, _CONFIG_IN_EFFECT.get(name))
    }
    return {**options, "config": needed} if needed else options


def _joined(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise ValueError(f"The storage options give two different values for {name}")
    return {**first, **second}
