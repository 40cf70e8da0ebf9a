"""A GET whose reply is polled for. Only the plainest reply is understood."""

from typing import TYPE_CHECKING

from tffs.plugin import SentRead, Stat, current_attempt
from tffs_s3.replies import Refusal, bad_reply, parse_size, stat_of

if TYPE_CHECKING:  # It is slow to import.
    from tffs_s3.connections import Response


class SentGet(SentRead):
    """`response` is to a request for the first `length` bytes of `url`."""

    def __init__(self, response: "Response", url: str, length: int) -> None:
        self._response = response
        self._url = url
        self._length = length
        self._attempt = current_attempt()

    def fileno(self) -> int:
        return self._response.fileno()

    def receive(self) -> tuple[Stat, bytes] | None:
        response = self._response
        body = response.poll(self._length)
        if body is None:
            return None
        headers = response.headers
        self._attempt.note_reply("GetObject", response.status, headers.get("x-amz-request-id", ""))
        if response.status >= 300:
            raise Refusal(response.status, "", "").as_error(self._url)
        span, _, total = headers.get("content-range", "").partition("/")
        size = parse_size(total)
        if (
            response.status != 206
            or size is None
            or len(body) != min(size, self._length)
            or span != f"bytes 0-{len(body) - 1}"
        ):
            raise bad_reply(self._url, "is not just the range that was asked for")
        return stat_of(self._url, headers, size), body

    def close(self) -> None:
        self._response.close()
