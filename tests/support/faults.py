"""What a `HostileProxy` can do to a request. Each fault is a function of one `Exchange`."""

import time
from dataclasses import dataclass, field, replace


@dataclass
class Response:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


def none(exchange):
    exchange.send(exchange.forward())


def answer(status, body=b"", headers=None):
    """Reply without asking the real server."""
    return lambda exchange: exchange.send(Response(status, headers or {}, body))


def refuse(status, code, message="As scripted", headers=None):
    document = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return answer(status, b'<?xml version="1.0" encoding="UTF-8"?>\n' + document.encode(), headers)


def alter(*, status=None, headers=None, body=lambda body: body, asking=None):
    """Change the request's headers (`asking`) or the response. A header set to None is dropped."""

    def fault(exchange):
        real = exchange.forward(changing=asking)
        kept = {k: v for k, v in (real.headers | (headers or {})).items() if v is not None}
        exchange.send(Response(status or real.status, kept, body(real.body)))

    return fault


def drop(exchange):
    exchange.drop()


def stall(exchange):
    exchange.hang()


def lose_reply(exchange):
    """The request takes effect, and its reply never comes."""
    exchange.forward()
    exchange.drop()


def cut(after, *, in_head=False, hang=False):
    """Stop after this many bytes of the body, or of the head; then close, or with `hang`, stall."""

    def fault(exchange):
        response = exchange.forward()
        head = exchange.head_of(response)
        exchange.write(head[:after] if in_head else head + response.body[:after])
        if hang:
            exchange.hang()
        exchange.drop()

    return fault


def trickle(piece, pause, *, in_head=False):
    def fault(exchange):
        response = exchange.forward()
        head = exchange.head_of(response)
        exchange.write(b"" if in_head else head)
        data = head + response.body if in_head else response.body
        for start in range(0, len(data), piece):
            time.sleep(pause)
            exchange.write(data[start : start + piece])

    return fault


def chunked(size, *, asking=None, whole=True):
    def fault(exchange):
        real = exchange.forward(changing=asking)
        headers = {k: v for k, v in real.headers.items() if k != "content-length"}
        pieces = [real.body[start : start + size] for start in range(0, len(real.body), size)]
        pieces = [*pieces, b""] if whole else pieces[: len(pieces) // 2]
        body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
        exchange.send(Response(real.status, headers | {"transfer-encoding": "chunked"}, body))
        if not whole:
            exchange.drop()

    return fault


def close_after_reply(exchange):
    none(exchange)
    exchange.drop()


def flip_a_bit(exchange):
    """Damage the request's body on its way to the server."""
    body = bytearray(exchange.request.body)
    body[len(body) // 2] ^= 1
    exchange.request = replace(exchange.request, body=bytes(body))
    none(exchange)


def curable(chance, request, *, stalls):
    """A fault, drawn from the `random.Random` given, after which a client can still succeed."""
    choices = [
        refuse(500, "InternalError"),
        refuse(503, "SlowDown"),
        answer(429),
        drop,
        lose_reply,
        close_after_reply,
        cut(chance.randrange(100), in_head=True),
        cut(int(2 ** chance.uniform(0, 21))),
    ]
    if request.operation in ("GetObject", "ListObjectsV2"):
        choices += [chunked(chance.randrange(1000, 100_000), whole=chance.random() < 0.5)]
    if request.operation in ("CompleteMultipartUpload", "CopyObject", "ListObjectsV2"):
        choices += [refuse(200, "InternalError")]
    if stalls:
        choices += [chance.choice([stall, cut(chance.randrange(1000), hang=True)])]
    return chance.choice(choices)
