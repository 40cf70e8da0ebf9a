"""The links between a contender and MinIO. Starts the proxy, shapes it and reads its counters."""

import contextlib
import json
import math
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    """What the proxy does to each request. By default, what AWS documents for S3."""

    # Points (z, seconds) of the delay's distribution: the delay at z standard deviations of a
    # normal draw. Its logarithm is linear between them and beyond them.
    delays: tuple[tuple[float, float], ...] = ((0, 0.025), (1, 0.025))
    bytes_per_second: float = 90e6
    late_share: float = 0.0
    late_seconds: float = 0.0
    slow_share: float = 0.0
    slow_bytes_per_second: float = 0.0
    # For all connections together, in each direction. Such a link also has small buffers.
    shared_bytes_per_second: float | None = None


SHAPES = {
    "distant": Shape(),
    # As others have measured S3: the median, the 90th and the 99th percentile.
    "tail": Shape(delays=((0, 0.026), (1.282, 0.040), (2.326, 0.100))),
    # A bad day. This is our own model.
    "rough": Shape(((0, 0.025), (1, 0.025 * math.exp(0.35))), 90e6, 0.02, 1.0, 0.03, 6e6),
    # Unlike the others in every figure, to show that nothing is tuned to theirs.
    "remote": Shape(((0, 0.080), (1, 0.080 * math.exp(0.2))), 25e6, 0.04, 3.0, 0.02, 1e6),
    # The distant link ten times slower, so that 2 cores stand for the 20 of a large machine.
    "wide": Shape(((0, 0.25), (1, 0.25)), 9e6),
    "thin": Shape(shared_bytes_per_second=2e6),
}

# Only tffs and the peers that its targets name run on these. Others would take many minutes.
SLOW_LINKS = ("wide", "thin")

# On the thin link, a work is cut down to about this much.
THIN_BYTES = 32 * 2**20

# These reach MinIO directly. On "busy", a thread of pure Python spins in the contender's process.
TLS_LINKS = ("tls", "busy")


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
    control_port: int

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def traffic(self) -> Traffic:
        """Everything carried since the proxy started."""
        return self._ask(None)

    def reshape(self, shape: Shape, seed: int) -> None:
        """With the same seed, the nth request from now on always meets the same fate."""
        self._ask({"seed": seed, **asdict(shape)})

    def _ask(self, message: object) -> Traffic:
        with (
            socket.create_connection(("127.0.0.1", self.control_port), timeout=10) as connection,
            connection.makefile("rb") as reply,
        ):
            connection.sendall(json.dumps(message).encode() + b"\n")
            return Traffic(**json.load(reply))


@contextlib.contextmanager
def proxy_link(upstream_port: int, shape: Shape, *, splice: bool = True) -> Iterator[Link]:
    """Puts the proxy in front of a plain HTTP server on loopback."""
    settings = {"upstream_port": upstream_port, "splice": splice}
    command = [sys.executable, "-I", Path(__file__).with_name("proxy.py"), json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            port, control_port = map(int, process.stdout.readline().split())
            link = Link(port, control_port)
            link.reshape(shape, 0)
            yield link
        finally:
            process.kill()
