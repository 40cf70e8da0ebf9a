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

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from tffs.errors import UnsupportedError
from tffs.plugin import current_attempt, hold_forks, path_error
from tffs_s3 import lean, native, sdk, sdk_connections
from tffs_s3.addresses import Address, is_ordinary_bucket
from tffs_s3.checksums import md5_header
from tffs_s3.connections import ConnectionPool, Response
from tffs_s3.credentials import CredentialSource, hide
from tffs_s3.mocks import mocked_store
from tffs_s3.options import S3Options
from tffs_s3.replies import OUT_OF_DESCRIPTORS, Refusal, Reply, network_error
from tffs_s3.sockets import TLSContext

_log = logging.getLogger("tffs")

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=.+/\d{8}/([^/]+)/s3/aws4_request,")

# The store works on these for a long time, and not every store sends blanks meanwhile.
_SLOW_OPERATIONS = {"CompleteMultipartUpload", "CopyObject", "DeleteObjects", "UploadPartCopy"}
_SLOW_FACTOR = 4

# botocore's one try of a second fails when many workers start together. More than this would
# make a machine that has no credentials at all wait too long to be told so.
_METADATA_TRIES = 3

# botocore's parsed service models. Sharing them makes a forked child's session ten times quicker.
_loaders: list[Any] = []


class _Intercepted(Exception):
    """Carries a request that botocore was about to send."""


class Session:
    """`_lock` guards the making of clients, which boto3 does not allow from two threads at once."""

    def __init__(self, options: S3Options, url: str, *, mocked: bool) -> None:
        self._options = options
        self._mocked = mocked
        self._lock = threading.RLock()
        self._clients: dict[tuple[str | None, float | None], Any] = {}
        self._signers: dict[str | None, Any] = {}
        self._routes: dict[tuple[str, str | None], lean.Route | str] = {}
        self._pools: dict[tuple[str, str], ConnectionPool] = {}
        self._tls: ssl.SSLContext | None = None
        with self._setting_up(url):
            if options.session:
                session = options.session()
                self._create_client = session.client
            else:
                session = self._botocore = _new_botocore_session(options)
                self._create_client = session.create_client
        unsigned = options.anonymous or options.config.get("signature_version") is UNSIGNED
        self._credentials = None if unsigned else CredentialSource(session)

    def endpoint(self, url: str) -> str:
        with self._setting_up(url):  # An unsigned client is made with no search for credentials.
            client = self._new_client(None, None, unsigned=True)
        endpoint = urlsplit(client.meta.endpoint_url)
        return str(endpoint.netloc + endpoint.path.rstrip("/"))

    def send(
        self, region: str | None, operation: str, address: Address, parameters: dict[str, Any]
    ) -> Reply:
        url = address.url
        # First, as this may wait on the network, and setting up a client holds off forks.
        credentials = self._credentials.current(url) if self._credentials else None
        route = self._route(address, region) if operation in lean.METHODS else None
        attempt = current_attempt()
        attempt.requests += 1
        timeout = attempt.timeout * (_SLOW_FACTOR if operation in _SLOW_OPERATIONS else 1)
        try:
            if isinstance(route, lean.Route):
                return lean.call(route, credentials, operation, url, parameters, timeout)
            return sdk.call(self._client(region, timeout, url), operation, url, parameters)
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
        return lean.send_get(route, credentials, parameters, current_attempt().timeout)

    def describe(self, region: str | None, address: Address) -> dict[str, str]:
        url = address.url
        with self._setting_up(url):
            settings = self._new_client(region, None, unsigned=True).meta
        source = self._credentials.describe(url) if self._credentials else "none needed"
        facts = {
            "Credentials": source,
            "Region": settings.region_name,
            "Endpoint": settings.endpoint_url,
        }
        if source != "none":  # Finding a route signs a request.
            facts |= self._describe_route(self._route(address, region))
        return facts

    def region(self, url: str) -> str:
        with self._setting_up(url):
            return str(self._new_client(None, None, unsigned=True).meta.region_name)

    def sign(
        self, region: str | None, url: str, method: str, seconds: int, parameters: Mapping[str, Any]
    ) -> str:
        if self._credentials:
            self._credentials.current(url)
        with self._setting_up(url):
            if region not in self._signers:
                # botocore's default for a URL is version 2, which newer buckets refuse.
                self._signers[region] = self._new_client(
                    region, None, unsigned=self._credentials is None, signature_version="s3v4"
                )
        try:
            return str(self._signers[region].generate_presigned_url(method, parameters, seconds))
        except (exceptions.ParamValidationError, exceptions.UnknownClientMethodError) as error:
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
            # No cause, as a parser's error quotes the line that it could not read.
            cause = re.sub(r"//[^/\s]*@", "//***@", f"Bad AWS configuration: {error}")
            raise path_error(OSError, url, cause) from None

    def _client(self, region: str | None, timeout: float | None, url: str) -> Any:
        key = (region, timeout)
        if key not in self._clients:
            with self._setting_up(url):
                if key not in self._clients:
                    unsigned = self._credentials is None
                    self._clients[key] = self._new_client(region, timeout, unsigned=unsigned)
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
        if route.connections.uses_tls:
            return {"Transport": "lean", "TLS": native.describe_tls(self._options)}
        return {"Transport": "lean"}

    def _new_client(
        self, region: str | None, timeout: float | None, *, unsigned: bool, **more: Any
    ) -> Any:
        """A client that makes one try. With no `timeout`, one that only prepares requests."""
        options = self._options
        s3 = {"payload_signing_enabled": True, **options.config.get("s3", {})}
        if options.addressing_style:
            s3["addressing_style"] = options.addressing_style
        settings = {
            "max_pool_connections": 1024,  # The core sets the real limit.
            "connect_timeout": timeout or 1,
            "read_timeout": timeout or 1,
            # The default checksums need `aws-chunked` bodies, which other stores refuse or keep.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **more,
            **options.config,
            "retries": {"mode": "standard", "total_max_attempts": 1},
            "s3": s3,
        }
        if unsigned:
            settings["signature_version"] = UNSIGNED
        client = self._create_client(
            "s3",
            region_name=region or options.region_name,
            endpoint_url=options.endpoint_url,
            verify=options.verify,
            config=Config(**settings),
        )
        if "@" in urlsplit(client.meta.endpoint_url).netloc:
            raise ValueError("the endpoint's URL has a user name or password in it")
        sdk_connections.harden(client)  # Also one from a session of the user's.
        events = client.meta.events
        events.register("provide-client-params.s3", _set_headers_aside)
        events.register("before-sign.s3", _adjust_headers)
        events.register_first("needs-retry.s3", _leave_redirects_to_us)
        if timeout is None:
            events.register_first("before-send.s3", _intercept)
        if self._mocked:
            events.register_last("before-send", _stay_in_mock)
        return client

    def _find_route(self, address: Address, region: str | None) -> lean.Route | str:
        """Have botocore prepare a request, and copy its way if that is fully understood."""
        if self._mocked:
            return "moto's mock_aws is active"
        if option := self._options.option_that_needs_boto3:
            return f"the S3 option {option} is set"
        if not is_ordinary_bucket(address.bucket):
            return "this is an access point or a directory bucket"
        try:
            self._client(region, None, address.url).head_object(Bucket=address.bucket, Key="k")
        except _Intercepted as intercepted:
            request = intercepted.args[0]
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
            fast_tls = native.why_no_fast_tls(self._options) is None
            port = target.port or default_port
            self._pools[place] = ConnectionPool(target.hostname, port, tls, fast_tls=fast_tls)
        return lean.Route(
            self._pools[place],
            host=target.netloc.removesuffix(f":{default_port}"),
            root=target.path.removesuffix("k"),
            region=signature[1] if signature else "",
        )

    def _tls_context(self) -> ssl.SSLContext:
        """Trusts what botocore's own connections would."""
        if self._tls is None:
            verify = self._options.verify
            if verify is None:
                configured = self._botocore.get_config_variable("ca_bundle")
                verify = configured or os.environ.get("REQUESTS_CA_BUNDLE") or True
            context = TLSContext(ssl.PROTOCOL_TLS_CLIENT)
            if verify is False:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            else:
                context.load_verify_locations(get_cert_path(verify))
            self._tls = context
        return self._tls


class _GuardedSession(botocore.session.Session):  # type: ignore[misc]
    """Makes the clients that fetch credentials, from STS or SSO, as safe to fork as S3's."""

    def create_client(self, *arguments: Any, **options: Any) -> Any:
        with hold_forks():
            client = super().create_client(*arguments, **options)
        sdk_connections.harden(client)
        return client


def _new_botocore_session(options: S3Options) -> _GuardedSession:
    """Not boto3's own session: boto3 cannot be imported once the interpreter has begun to exit."""
    core = _GuardedSession(profile=options.profile_name)
    if not _loaders:
        _loaders.append(core.get_component("data_loader"))
    core.register_component("data_loader", _loaders[0])
    # The AWS CLI reads this variable, and botocore only AWS_DEFAULT_REGION.
    if region := options.region_name or os.environ.get("AWS_REGION"):
        core.set_config_variable("region", region)
    if options.aws_access_key_id:
        core.set_credentials(
            options.aws_access_key_id, options.aws_secret_access_key, options.aws_session_token
        )
    tries = "metadata_service_num_attempts"
    if f"AWS_{tries.upper()}" not in os.environ and tries not in core.get_scoped_config():
        core.set_config_variable(tries, _METADATA_TRIES)
    return core


def _intercept(request: Any, **_: object) -> None:
    raise _Intercepted(request)


def _stay_in_mock(**_: object) -> None:
    if mocked_store() is None:
        raise sdk.MockEnded


def _leave_redirects_to_us(request_dict: Any, **_: object) -> None:
    """botocore's own search for the region recurses without end if that is redirected too."""
    request_dict["context"].setdefault("s3_redirect", {})["redirected"] = True


def _set_headers_aside(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """As parameters, botocore would rewrite some of them, and refuse others."""
    context["tffs_headers"] = params.pop("Headers", {})


def _adjust_headers(request: Any, operation_name: str, **_: object) -> None:
    for name, value in request.context.get("tffs_headers", {}).items():
        if name not in request.headers:
            request.headers[name] = value
    # Waiting for "100 Continue" costs a round trip, or a second where a store never says it.
    del request.headers["Expect"]
    if operation_name == "DeleteObjects" and "Content-MD5" not in request.headers:
        # botocore sends only a CRC32, which older stores do not accept.
        request.headers["Content-MD5"] = md5_header([request.body])
