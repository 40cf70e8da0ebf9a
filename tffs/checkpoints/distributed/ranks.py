"""The ranks of a collective call, and how they agree. An error on any of them is raised on all.

They talk in rounds: each sends rank 0 a value, and gets one back. A rank that fails sends its error
in place of its next value. If one dies, rank 0 tells the others, and they all hang up.
"""

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")
Reply = TypeVar("Reply")

# Each send costs a handshake, so a message's first one carries this much along with its length.
_FIRST_BYTES = 4096


class RankLink(Protocol):
    """Moves bytes between two ranks, and raises ConnectionError once the other has hung up."""

    def reach(self, ranks: Iterable[int]) -> None:
        """Connect to ranks that name this one in their own call. Rank 0 is always connected."""

    def send(self, rank: int, data: memoryview) -> None: ...

    def receive(self, rank: int, data: memoryview) -> None: ...

    def close(self) -> None: ...


class Ranks:
    """This rank's view of its group. `Ranks()` is a single process with no group."""

    def __init__(
        self, rank: int = 0, size: int = 1, connect: Callable[[], RankLink] | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.is_group = connect is not None
        self._connect = connect
        self._link: RankLink | None = None
        self._busy = threading.Lock()
        self._what = ""
        self._shared: Exception | None = None  # What the last round had every rank raise.

    def connect(self) -> None:
        """Returns once rank 0 has made this call too, and on rank 0, once all have."""
        if self._connect is not None and self._link is None and self.size > 1:
            self._link = self._connect()

    @contextlib.contextmanager
    def call(self, what: str, *, wait: bool = True) -> Iterator[None]:
        """Wrap a public call, in the user's thread. `what` must be the same on every rank.

        Without `wait`, an error after its last round reaches the others only in their next one.
        """
        self.connect()
        with self.resumed(what, wait=wait):
            yield

    @contextlib.contextmanager
    def resumed(self, what: str, *, wait: bool = True) -> Iterator[None]:
        """Like `call`, in any thread, since it never connects."""
        if self.size == 1:
            yield
            return
        if not self._busy.acquire(blocking=False):
            raise RuntimeError(f"This rank cannot start {what} while it is {self._what}")
        try:
            self._what = what
            with self.together(wait=wait):
                yield
        finally:
            self._shared = None
            self._busy.release()

    @contextlib.contextmanager
    def together(self, *, wait: bool = True) -> Iterator[None]:
        """All ranks leave the block in the same way: with no error, or with that of the lowest."""
        try:
            yield
        except Exception as error:
            if self._link is not None and error is not self._shared:
                self._round(None, lambda values: values, error)
            raise
        except BaseException:
            self._hang_up()
            raise
        if wait:
            self.wait_for_all()

    def scatter(self, value: Value, plan: Callable[[list[Value]], Sequence[Reply]]) -> Reply:
        """Rank 0 makes a reply for each rank, from the values of all."""
        return plan([value])[0] if self.size == 1 else self._round(value, plan, None)

    def decide(self, value: Value, combine: Callable[[list[Value]], Reply]) -> Reply:
        """Rank 0 makes one reply for all."""
        return self.scatter(value, lambda values: [combine(values)] * self.size)

    def from_first(self, work: Callable[[], Reply]) -> Reply:
        """Rank 0 does the work, once all have come this far."""
        return self.decide(None, lambda _: work())

    def wait_for_all(self) -> None:
        self.from_first(lambda: None)

    @contextlib.contextmanager
    def linked(self) -> Iterator[RankLink]:
        """The link, for sending directly. An error hangs up, as the others cannot be told of it."""
        try:
            if self._link is None:
                raise ConnectionError("The ranks have lost each other")
            yield self._link
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _round(
        self, value: Value, plan: Callable[[list[Value]], Sequence[Reply]], error: Exception | None
    ) -> Reply:
        self._shared = None
        message = self._what, value, None if error is None else _pickled_error(error, self.rank)
        with self.linked() as link:
            if self.rank:
                _send(link, 0, message)
                if isinstance(answer := _receive(link, 0), ConnectionError):
                    raise answer
                reply, failure = answer
            else:
                messages = [message, *_receive_all(link, self.size)]
                failure = next((failed for _, _, failed in messages if failed), None)
                replies: Sequence[Any] = [None] * self.size
                if failure is None:
                    try:
                        _check_same([what for what, _, _ in messages])
                        replies = plan([sent for _, sent, _ in messages])
                    except Exception as own:
                        error, failure = own, _pickled_error(own, 0)
                for rank in range(1, self.size):
                    with contextlib.suppress(ConnectionError):  # The next round tells the rest.
                        _send(link, rank, (replies[rank], failure))
                reply = replies[0]
        if failure is None:
            return reply  # type: ignore[no-any-return]
        if error is None or failure[0] != self.rank:
            error = pickle.loads(failure[1])
            error.add_note(f"This is from rank {failure[0]}")
        self._shared = error
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.


def _receive_all(link: RankLink, size: int) -> list[Any]:
    """If a rank is lost, tell the others. Forked workers can hide a hang-up from them."""
    messages, lost = {}, []
    for rank in range(1, size):
        try:
            messages[rank] = _receive(link, rank)
        except ConnectionError as error:
            lost.append(error)
    if lost:
        for rank in messages:
            with contextlib.suppress(ConnectionError):
                _send(link, rank, lost[0])
        raise lost[0]
    return list(messages.values())


def _check_same(whats: list[str]) -> None:
    for rank, what in enumerate(whats):
        if what != whats[0]:
            raise ValueError(f"The ranks disagree: rank 0 is {whats[0]}, and rank {rank} is {what}")


def _pickled_error(error: Exception, rank: int) -> tuple[int, bytes]:
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        data = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return rank, data


def _send(link: RankLink, rank: int, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    framed = bytearray(len(data).to_bytes(8, "little") + data).ljust(_FIRST_BYTES)
    link.send(rank, memoryview(framed)[:_FIRST_BYTES])
    if rest := memoryview(framed)[_FIRST_BYTES:]:
        link.send(rank, rest)


def _receive(link: RankLink, rank: int) -> Any:
    link.receive(rank, first := memoryview(bytearray(_FIRST_BYTES)))
    rest = bytearray(max(8 + int.from_bytes(first[:8], "little") - _FIRST_BYTES, 0))
    if rest:
        link.receive(rank, memoryview(rest))
    return pickle.loads(b"".join([first[8:], rest]))  # It ignores the padding.
