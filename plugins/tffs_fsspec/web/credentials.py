"""Keeps the credentials in the options away from every host but the one that they are for."""

import re
from collections.abc import Mapping
from typing import Any

import aiohttp
from yarl import URL

from tffs.plugin import path_error

_SECRET_HEADER = re.compile(r"auth|cookie|credential|key|passw|secret|session|sign|token", re.I)


class Credentials:
    """An item of `headers` may be a URL, and the headers for that host alone.

    Nothing says which host other credentials are for, so they allow requests to only one. Only
    the session's event loop uses this.
    """

    def __init__(self, request_options: Mapping[str, Any], client_options: Mapping[str, Any]):
        given = dict(request_options.get("headers") or {})
        self._by_host = {
            _host_of(URL(url)): dict(headers)
            for url, headers in given.items()
            if isinstance(headers, Mapping)
        }
        self._common = {name: it for name, it in given.items() if not isinstance(it, Mapping)}
        names = [*self._common, *dict(client_options.get("headers") or {})]
        self._secret_names = [name for name in names if _SECRET_HEADER.search(name)]
        self._allows_one_host = bool(self._secret_names) or any(
            options.get(name)
            for options in (request_options, client_options)
            for name in ("auth", "cookies")
        )
        self._first_host: str | None = None
        self.traces: list[aiohttp.TraceConfig] = []
        if self._secret_names or self._by_host:
            self.traces.append(aiohttp.TraceConfig())
            self.traces[0].on_request_redirect.append(self._before_redirect)

    def headers_for(self, url: URL, path: str) -> dict[str, str]:
        host = _host_of(url)
        first = self._first_host = self._first_host or host
        if self._allows_one_host and host != first:
            cause = (
                f"The credentials in the options went to {first}, and are not sent to a second "
                "host. Use another FileSystem, or name each host, as in "
                "{'headers': {'https://example.com': {'Authorization': ...}}}"
            )
            raise path_error(PermissionError, path, cause)
        return {**self._common, **self._by_host.get(host, {})}

    async def _before_redirect(
        self, session: object, context: object, redirect: aiohttp.TraceRequestRedirectParams
    ) -> None:
        """aiohttp itself keeps only Authorization and Cookie from another host."""
        reply, host = redirect.response.headers, _host_of(redirect.url)
        if _host_of(redirect.url.join(URL(reply.get("Location") or reply.get("URI", "")))) != host:
            for name in [*self._secret_names, *self._by_host.get(host, ())]:
                redirect.headers.popall(name, None)


def _host_of(url: URL) -> str:
    return f"{url.host}:{url.port}"
