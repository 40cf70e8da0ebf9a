"""One boto3 session: its credentials, its clients, and what it says about reaching a bucket."""

import base64
import hashlib
import os
import re
import ssl
import threading
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from tffs.plugin import hold_forks, path_error
from tffs_s3.addresses import is_ordinary_bucket
from tffs_s3.connections import ConnectionPool
from tffs_s3.lean import Route
from tffs_s3.options import S3Options
from tffs_s3.sdk import botocore_errors
from tffs_s3.signing import Credentials

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/([^/]+)/s3/aws4_request,")

# botocore's parsed service models. Sharing them makes a forked child's session ten times quicker.
_loaders: list[Any] = []


class _Intercepted(Exception):
    """Carries a request that botocore was about to send."""


class Session:
    """`_lock` guards the making of clients, which boto3 does not allow from two threads at once."""

    def __init__(self, options: S3Options, *, lean: bool) -> None:
        self._options = options
        self._lean = lean and options.transport == "auto" and options.session is None
        self._lock = threading.RLock()
        self._clients: dict[tuple[str | None, float | None], Any] = {}
        self._routes: dict[tuple[str, str | None], Route | None] = {}
        self._pools: dict[tuple[str, str], ConnectionPool] = {}
        self._tls: ssl.SSLContext | None = None
        self._boto3 = options.session() if options.session else _new_boto3_session(options)
        endpoint = urlsplit(self.client(None, None).meta.endpoint_url)
        self.endpoint: str = endpoint.netloc.rpartition("@")[2] + endpoint.path.rstrip("/")

    def client(self, region: str | None, timeout: float | None) -> Any:
        """A client that makes one try. With no `timeout`, one that only prepares requests."""
        key = (region, timeout)
        if key not in self._clients:
            with hold_forks(), self._lock:
                if key not in self._clients:
                    self._clients[key] = self._new_client(region, timeout)
        return self._clients[key]

    def route(self, bucket: str, region: str | None, url: str) -> Route | None:
        """How the lean transport reaches a bucket, or None if only boto3 should."""
        key = (bucket, region)
        if key not in self._routes:
            with hold_forks(), self._lock, botocore_errors(url):
                if key not in self._routes:
                    self._routes[key] = self._find_route(bucket, region, url)
        return self._routes[key]

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
        for client in list(self._clients.values()):
            client.close()

    def _new_client(self, region: str | None, timeout: float | None) -> Any:
        options = self._options
        s3 = {"payload_signing_enabled": True, **options.config.get("s3", {})}
        if options.addressing_style:
            s3["addressing_style"] = options.addressing_style
        settings = {
            "max_pool_connections": 128,
            "connect_timeout": timeout or 1,
            "read_timeout": timeout or 1,
            # The default checksums need `aws-chunked` bodies, which other stores refuse or keep.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **options.config,
            "retries": {"mode": "standard", "total_max_attempts": 1},
            "s3": s3,
        }
        if options.anonymous:
            settings["signature_version"] = UNSIGNED
        client = self._boto3.client(
            "s3",
            region_name=region or options.region_name,
            endpoint_url=options.endpoint_url,
            verify=options.verify,
            config=Config(**settings),
        )
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
        if timeout is None:
            client.meta.events.register_first("before-send.s3", _intercept)
        return client

    def _find_route(self, bucket: str, region: str | None, url: str) -> Route | None:
        """Have botocore prepare a request, and copy its way if that is fully understood."""
        config = self._options.config
        if not self._lean or not is_ordinary_bucket(bucket) or set(config) - {"s3"}:
            return None
        try:
            self.client(region, None).head_object(Bucket=bucket, Key="k")
        except _Intercepted as intercepted:
            request = intercepted.args[0]
        else:
            return None
        target = urlsplit(request.url)
        authorization = request.headers.get("Authorization", b"")
        signature = _SIGNATURE.match(os.fsdecode(authorization))
        if (
            target.query
            or not target.hostname
            or "@" in target.netloc
            or (signature is None) != self._options.anonymous
            or target.scheme in get_environ_proxies(request.url)
        ):
            return None
        default_port = 443 if target.scheme == "https" else 80
        place = (target.scheme, target.netloc)
        if place not in self._pools:
            tls = self._tls_context(url) if target.scheme == "https" else None
            self._pools[place] = ConnectionPool(target.hostname, target.port or default_port, tls)
        source = None if signature is None else self._boto3.get_credentials()

        def credentials() -> Credentials:
            assert source is not None
            try:
                frozen: Credentials = source.get_frozen_credentials()  # One thread refreshes.
            except Exception as error:
                with botocore_errors(f"s3://{bucket}"):
                    if isinstance(error, RuntimeError):  # They were refreshed, and are too old.
                        raise path_error(PermissionError, f"s3://{bucket}", str(error)) from error
                    raise
            return frozen

        return Route(
            self._pools[place],
            host=target.netloc.removesuffix(f":{default_port}"),
            root=target.path.removesuffix("k"),
            region=signature[1] if signature else "",
            credentials=credentials if signature else None,
        )

    def _tls_context(self, url: str) -> ssl.SSLContext:
        """Trusts what botocore's own connections would."""
        if self._tls is None:
            verify = self._options.verify
            if verify is None:
                configured = self._boto3._session.get_config_variable("ca_bundle")
                verify = configured or os.environ.get("REQUESTS_CA_BUNDLE") or True
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if verify is False:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            else:
                bundle = get_cert_path(verify)
                try:
                    context.load_verify_locations(
                        **{"capath" if os.path.isdir(bundle) else "cafile": bundle}
                    )
                except OSError as error:
                    cause = f"Cannot load the CA bundle {bundle!r}: {error}"
                    raise path_error(OSError, url, cause) from error
            self._tls = context
        return self._tls


def _new_boto3_session(options: S3Options) -> Any:
    core = botocore.session.get_session()
    if _loaders:
        core.register_component("data_loader", _loaders[0])
    else:
        _loaders.append(core.get_component("data_loader"))
    return boto3.Session(
        botocore_session=core,
        profile_name=options.profile_name,
        region_name=options.region_name,
        aws_access_key_id=options.aws_access_key_id,
        aws_secret_access_key=options.aws_secret_access_key,
        aws_session_token=options.aws_session_token,
    )


def _intercept(request: Any, **_: object) -> None:
    raise _Intercepted(request)


def _add_content_md5(request: Any, **_: object) -> None:
    """botocore now sends a CRC32 instead, which older stores do not accept."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
