"""One boto3 session: its clients, and what it says about reaching a bucket."""

import contextlib
import logging
import os
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from botocore import UNSIGNED, exceptions
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from tffs.errors import UnsupportedError
from tffs.plugin import current_attempt, hold_forks, path_error
from tffs_s3.http import native
from tffs_s3.http.connections import ConnectionPool, Response
from tffs_s3.http.errors import OUT_OF_DESCRIPTORS, network_error
from tffs_s3.http.tls import GuardedContext
from tffs_s3.options import S3Options
from tffs_s3.protocol.addresses import Address, is_ordinary_bucket
from tffs_s3.protocol.replies import Refusal, Reply
from tffs_s3.session.credentials import CredentialSource, hide
from tffs_s3.session.sdk_clients import Intercepted, new_botocore_session, new_client
from tffs_s3.transport import lean, sdk

_log = logging.getLogger("tffs")

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/([^/]+)/s3/aws4_request,")

# The store works on these for a long time, and not every store sends blanks meanwhile.
_SLOW_OPERATIONS = {"CompleteMultipartUpload", "CopyObject", "DeleteObjects", "UploadPartCopy"}
_SLOW_FACTOR = 4


class Session:
    """`_lock` guards the making of clients, which boto3 does not allow from two threads at once."""

    def __init__(self, options: S3Options, url: str, *, mocked: bool) -> None:
        self._options = options
        self._mocked = mocked
        self._lock = threading.RLock()
        self._clients: dict[tuple[str | None, float | None, object], Any] = {}
        self._routes: dict[tuple[str, str | None], lean.Route | str] = {}
        self._pools: dict[tuple[str, str], ConnectionPool] = {}
        self._tls: GuardedContext | None = None
        with self._setting_up(url):
            if options.session:
                session = options.session()
                self._create_client = session.client
            else:
                session = self._botocore = new_botocore_session(options)
                self._create_client = session.create_client
        unsigned = options.anonymous or options.config.get("signature_version") is UNSIGNED
        self._credentials = None if unsigned else CredentialSource(session)
        self._signature = UNSIGNED if unsigned else None

    def settings(self, region: str | None, url: str) -> Any:
        """botocore's `endpoint_url` and `region_name`, found with no search for credentials."""
        return self._client(region, None, UNSIGNED, url).meta

    def send(
        self, region: str | None, operation: str, address: Address, parameters: dict[str, Any]
    ) -> Reply:
        url = address.url
        # Credentials come first: they may wait on the network, and `_setting_up` holds off forks.
        credentials = self._credentials.current(url) if self._credentials else None
        route = self._route(address, region) if operation in lean.METHODS else None
        attempt = current_attempt()
        attempt.requests += 1
        timeout = attempt.timeout * (_SLOW_FACTOR if operation in _SLOW_OPERATIONS else 1)
        try:
            if isinstance(route, lean.Route):
                return lean.call(route, credentials, operation, url, parameters, timeout)
            client = self._client(region, timeout, self._signature, url)
            return sdk.call(client, operation, url, parameters)
        except Refusal as refusal:
            refusal.message = hide(parameters.get("SSECustomerKey"), refusal.message)
            if self._credentials:
                refusal.message = self._credentials.hide_in(refusal.message)
            raise

    def send_get(
        self, region: str | None, address: Address, parameters: dict[str, Any]
    ) -> Response | None:
        credentials = self._credentials.current(address.url) if self._credentials else None
        route = self._route(address, region)
        if not isinstance(route, lean.Route) or not route.connections.can_poll:
            raise path_error(UnsupportedError, address.url)
        return lean.send_get(route, credentials, address.key, parameters, current_attempt().timeout)

    def describe(self, region: str | None, address: Address) -> dict[str, str]:
        url = address.url
        settings = self.settings(region, url)
        source = self._credentials.describe(url) if self._credentials else "none needed"
        facts = {
            "Credentials": source,
            "Region": settings.region_name,
            "Endpoint": settings.endpoint_url,
        }
        if source != "none":  # Finding a route signs a request.
            facts |= self._describe_route(self._route(address, region))
        return facts

    def sign(
        self, region: str | None, url: str, method: str, seconds: int, parameters: Mapping[str, Any]
    ) -> str:
        if self._credentials:
            self._credentials.current(url)
        # botocore's default for a URL is version 2, which newer buckets refuse.
        # It chooses well only for an access point in many regions, which needs version 4A.
        version = None if parameters.get("Bucket", "").endswith(".mrap") else "s3v4"
        signature = self._signature or self._options.config.get("signature_version", version)
        client = self._client(region, None, signature, url)
        try:
            return str(client.generate_presigned_url(method, parameters, seconds))
        except exceptions.BotoCoreError as error:
            raise ValueError(f"Cannot sign {url!r}: {error}") from None

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
        for client in list(self._clients.values()):
            client.close()

    @contextlib.contextmanager
    def _setting_up(self, url: str) -> Iterator[None]:
        """For work that imports modules and reads the user's AWS files, but sends nothing."""
        try:
            with hold_forks(), self._lock:
                yield
        except Exception as error:
            if isinstance(error, OSError) and error.filename == url:
                raise
            if isinstance(error, ssl.SSLError) or getattr(error, "errno", 0) in OUT_OF_DESCRIPTORS:
                raise network_error(error, url) from error
            # The cause is dropped, as a parser's error quotes the line that it could not read.
            cause = re.sub(r"//[^/\s]*@", "//***@", f"Bad AWS configuration: {error}")
            raise path_error(OSError, url, cause) from None

    def _client(
        self, region: str | None, timeout: float | None, signature: object, url: str
    ) -> Any:
        key = (region, timeout, signature)
        if key not in self._clients:
            with self._setting_up(url):
                if key not in self._clients:
                    create, options = self._create_client, self._options
                    self._clients[key] = new_client(create, options, *key, mocked=self._mocked)
        return self._clients[key]

    def _route(self, address: Address, region: str | None) -> lean.Route | str:
        """How the lean transport reaches a bucket, or the reason why only boto3 should."""
        key = (address.bucket, region)
        if key not in self._routes:
            with self._setting_up(address.url):
                if key not in self._routes:
                    route = self._routes[key] = self._find_route(address, region)
                    choice = ", with TLS ".join(self._describe_route(route).values())
                    _log.debug("transport for s3://%s: %s", address.bucket, choice)
        return self._routes[key]

    def _describe_route(self, route: lean.Route | str) -> dict[str, str]:
        if isinstance(route, str):
            return {"Transport": f"boto3, because {route}"}
        if not route.connections.uses_tls:
            return {"Transport": "lean"}
        tls = f"read from {ssl.OPENSSL_VERSION} directly, without the GIL"
        if reason := self._why_no_fast_tls():
            tls = f"read through Python's ssl module, because {reason}"
        return {"Transport": "lean", "TLS": tls}

    def _why_no_fast_tls(self) -> str | None:
        if not self._options.fast_tls:
            return "the S3 option fast_tls is off"
        return native.why_no_fast_tls()

    def _find_route(self, address: Address, region: str | None) -> lean.Route | str:
        """Have botocore prepare a request, and copy its way if that is fully understood."""
        if self._mocked:
            return "moto's mock_aws is active"
        if option := self._options.option_that_needs_boto3:
            return f"the S3 option {option} is set"
        if not is_ordinary_bucket(address.bucket):
            return "this is an access point or a directory bucket"
        client = self._client(region, None, self._signature, address.url)
        try:
            client.head_object(Bucket=address.bucket, Key="k")
        except Intercepted as intercepted:
            request = intercepted.args[0]
            # botocore's frames hold it in a cycle, which would keep each caller's variables.
            intercepted.__traceback__ = None
        else:
            return "a botocore hook answers requests itself"
        target = urlsplit(request.url)
        signature = _SIGNATURE.match(os.fsdecode(request.headers.get("Authorization", b"")))
        if target.query or not target.hostname or bool(signature) != bool(self._credentials):
            return "botocore addresses or signs this bucket in an unusual way"
        if target.scheme in get_environ_proxies(request.url):
            return "an HTTP proxy is set"
        default_port = 443 if target.scheme == "https" else 80
        place = (target.scheme, target.netloc)
        if place not in self._pools:
            tls = self._tls_context() if target.scheme == "https" else None
            fast_tls = self._why_no_fast_tls() is None
            port = target.port or default_port
            self._pools[place] = ConnectionPool(target.hostname, port, tls, fast_tls=fast_tls)
        return lean.Route(
            self._pools[place],
            host=target.netloc.removesuffix(f":{default_port}"),
            root=target.path.removesuffix("k"),
            region=signature[1] if signature else "",
        )

    def _tls_context(self) -> GuardedContext:
        """Trusts what botocore's own connections would."""
        if self._tls is None:
            verify = self._options.verify
            if verify is None:
                configured = self._botocore.get_config_variable("ca_bundle")
                verify = configured or os.environ.get("REQUESTS_CA_BUNDLE") or True
            context = GuardedContext(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            if verify is False:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            else:
                context.load_verify_locations(get_cert_path(verify))
            self._tls = context
        return self._tls
