"""Sets up botocore's sessions and clients, so that each call is one try and a fork is safe."""

import os
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import botocore.httpsession
import botocore.session
from botocore.config import Config

from tffs.plugin import hold_forks
from tffs_s3.mocks import mocked_store
from tffs_s3.options import S3Options
from tffs_s3.protocol.addresses import is_directory_bucket
from tffs_s3.protocol.checksums import md5_header
from tffs_s3.transport import sdk, sdk_connections

# botocore's one try of a second fails when many workers start together. More than this would
# make a machine that has no credentials at all wait too long to be told so.
_METADATA_TRIES = 3

# botocore's parsed service models. Sharing them makes a forked child's session ten times quicker.
_loaders: list[Any] = []


class Intercepted(Exception):
    """Carries a request that botocore was about to send."""


class _EveryService(list[str]):
    """botocore lists its 400 services twice, only to check a name. That takes 25 ms."""

    def __contains__(self, name: object) -> bool:
        return True


class _GuardedSession(botocore.session.Session):  # type: ignore[misc]
    """Makes the clients that fetch credentials, from STS or SSO, as safe to fork as S3's.

    A session that the user supplies has no such guard.
    """

    def create_client(self, *arguments: Any, **options: Any) -> Any:
        _follow_truststore()
        with hold_forks():
            client = super().create_client(*arguments, **options)
        sdk_connections.harden(client)
        return client


def new_botocore_session(options: S3Options) -> _GuardedSession:
    """This avoids boto3's session, since boto3 cannot be imported while the interpreter exits."""
    _follow_truststore()
    core = _GuardedSession(profile=options.profile_name)
    if not _loaders:
        loader = core.get_component("data_loader")
        loader.list_available_services = lambda type_name: _EveryService()
        _loaders.append(loader)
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


def new_client(
    create: Callable[..., Any],
    options: S3Options,
    region: str | None,
    timeout: float | None,
    signature: object,
    *,
    mocked: bool,
) -> Any:
    """A client that makes one try. With no `timeout`, it raises Intercepted instead of sending.

    `signature` is a `signature_version` of botocore's, or None for its default.
    """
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
        **options.config,
        "retries": {"mode": "standard", "total_max_attempts": 1},
        "s3": s3,
    }
    if signature is not None:
        settings["signature_version"] = signature
    client = create(
        "s3",
        region_name=region or options.region_name,
        endpoint_url=options.endpoint_url,
        verify=options.verify,
        config=Config(**settings),
    )
    if "@" in urlsplit(client.meta.endpoint_url).netloc:
        raise ValueError("the endpoint's URL has a user name or password in it")
    sdk_connections.harden(client)  # A client from the user's own session needs it too.
    events = client.meta.events
    events.register("provide-client-params.s3", _set_headers_aside)
    events.register("before-sign.s3", _adjust_headers)
    events.register_first("needs-retry.s3", _leave_redirects_to_us)
    if timeout is None:
        events.register_first("before-send.s3", _intercept)
        events.register("provide-client-params.s3", _sign_for_directory_bucket)
    if mocked:
        events.register_last("before-send", _stay_in_mock)
    return client


def _follow_truststore() -> None:
    """Once truststore has replaced `ssl`'s class, the one that botocore kept cannot be set up."""
    if ssl.SSLContext.__module__ != "ssl":
        botocore.httpsession.SSLContext = ssl.SSLContext


def _intercept(request: Any, **_: object) -> None:
    raise Intercepted(request)


def _sign_for_directory_bucket(
    params: dict[str, Any], context: dict[str, Any], **_: object
) -> None:
    """This signs with the caller's own keys. botocore's session would end a URL in 5 minutes."""
    if is_directory_bucket(params.get("Bucket", "")):
        context["signing"] = {"signing_name": "s3express"}


def _stay_in_mock(**_: object) -> None:
    if mocked_store() is None:
        raise sdk.MockEnded


def _leave_redirects_to_us(request_dict: Any, **_: object) -> None:
    """botocore's own search for the region recurses without end if that is redirected too."""
    request_dict["context"].setdefault("s3_redirect", {})["redirected"] = True


def _set_headers_aside(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    """Keep `Headers` out of the parameters, since botocore would rewrite or refuse them."""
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
