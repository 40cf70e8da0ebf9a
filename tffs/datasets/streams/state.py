"""How far one process has come in an epoch, and the state that says so."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from tffs.datasets.checks import check_same_settings, check_state_fields
from tffs.datasets.order.shares import StreamSettings
from tffs.datasets.order.shuffle_buffer import ShuffleBuffer

_FORMAT_VERSION = 1


class StreamPosition(NamedTuple):
    """Reading starts again at the earliest part with a sample that is still to be handed out."""

    epoch: int
    yielded: int = 0
    part: int = 0
    samples_before_part: int = 0


class StreamProgress:
    """Counts the samples of one pass, and works out its position when asked."""

    def __init__(
        self,
        settings: StreamSettings,
        start: StreamPosition,
        buffer: ShuffleBuffer[Any] | None,
        last: "StreamProgress | None",
    ) -> None:
        self.settings = settings
        self.start = start
        self.buffer = buffer
        self.yielded = start.yielded
        self.has_begun = self.is_open = self.has_ended = False
        self._parts = deque([(start.part, start.samples_before_part)])
        last = last and last.in_force()
        self._outer: StreamProgress | None = last if last and last.is_open else None

    @property
    def given(self) -> int:
        return self.yielded - self.start.yielded

    def in_force(self) -> "StreamProgress":
        """This pass or, once it is over, the one that it ran inside, unless that is only a look."""
        outer = self._outer
        if outer is None or self.is_open or not outer.is_open or outer.given <= 1:
            return self
        return outer if self.has_ended or outer.given >= self.given else self

    def begin_part(self, part: int, samples_before: int) -> None:
        self._parts.append((part, samples_before))

    def position(self) -> StreamPosition:
        if self.yielded == self.start.yielded:
            return self.start
        oldest = None if self.buffer is None else self.buffer.oldest()
        while len(self._parts) > 1 and (oldest is None or self._parts[1][1] <= oldest):
            self._parts.popleft()
        return StreamPosition(self.start.epoch, self.yielded, *self._parts[0])


def to_state(settings: StreamSettings, position: StreamPosition) -> dict[str, Any]:
    return {"version": _FORMAT_VERSION, **settings._asdict(), **position._asdict()}


def from_state(state: Mapping[str, Any], settings: StreamSettings) -> StreamPosition:
    """Refuses a state of other files, or with other settings."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is not the state_dict() of a tffs dataset")
    check_state_fields(state, "dataset", _FORMAT_VERSION, to_state(settings, StreamPosition(0)))
    if state["files"] != settings.files:
        raise ValueError("The state is of a dataset whose files have other names or sizes")
    check_same_settings(state, settings._asdict())
    position = StreamPosition(*(state[name] for name in StreamPosition._fields))
    if not all(isinstance(number, int) and number >= 0 for number in position) or (
        position.samples_before_part > position.yielded
    ):
        raise ValueError(f"The dataset's state is damaged: {position}")
    return position
