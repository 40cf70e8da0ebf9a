"""The "distant" link: starts the proxy and reads its counters."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# What AWS documents for S3: tens of milliseconds to the first byte, 85-90 MB/s a connection.
DELAY_SECONDS = 0.025
BYTES_PER_SECOND = 90e6


@dataclass(frozen=True)
class Traffic:
    """Requests, and bytes of their bodies. Heads and chunk framing are not counted."""

    requests: int
    bytes_down: int
    bytes_up: int

    def __sub__(self, earlier: "Traffic") -> "Traffic":
        return Traffic(
            self.requests - earlier.requests,
            self.bytes_down - earlier.bytes_down,
            self.bytes_up - earlier.bytes_up,
        )


@dataclass(frozen=True)
class Link:
    """A running proxy. It pickles, so any process can read the counters."""

    port: int
    counter_port: int

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def traffic(self) -> Traffic:
        """Everything carried since the proxy started."""
        with (
            socket.create_connection(("127.0.0.1", self.counter_port), timeout=10) as connection,
            connection.makefile("rb") as reply,
        ):
            return Traffic(**json.load(reply))


@contextlib.contextmanager
def distant_link(
    upstream_port: int,
    *,
    delay_seconds: float = DELAY_SECONDS,
    bytes_per_second: float = BYTES_PER_SECOND,
    splice: bool = True,
) -> Iterator[Link]:
    """Puts the proxy in front of a plain HTTP server on loopback."""
    settings = {
        "upstream_port": upstream_port,
        "delay_seconds": delay_seconds,
        "bytes_per_second": bytes_per_second,
        "splice": splice,
    }
    command = [sys.executable, "-I", Path(__file__).with_name("proxy.py"), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            port, counter_port = map(int, process.stdout.readline().split())
            yield Link(port, counter_port)
        finally:
            process.kill()
