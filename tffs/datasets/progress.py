"""How far one process has come in an epoch, and the state that says so."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from tffs.datasets.shuffling import ShuffleBuffer
from tffs.datasets.splitting import Part, split

_FORMAT_VERSION = 1


class Plan(NamedTuple):
    """All that decides the order of one process's samples, but for the epoch."""

    files: str
    shuffle: bool
    seed: int
    shuffle_buffer: int
    samples_per_rank: int | None
    rank: int
    world_size: int
    worker: int
    num_workers: int


def worker_share(of_rank: list[Part], plan: Plan) -> list[Part]:
    evenly = plan.samples_per_rank is not None
    return split(of_rank, plan.worker, plan.num_workers or 1, evenly=evenly)


def quota(plan: Plan) -> int | None:
    """The same on every rank for each worker, so that the ranks' batches agree as well."""
    if plan.samples_per_rank is None:
        return None
    return len(range(plan.worker, plan.samples_per_rank, plan.num_workers or 1))


class Position(NamedTuple):
    """Reading starts again at the earliest part with a sample that is still to be handed out."""

    epoch: int
    yielded: int = 0
    part: int = 0
    samples_before_part: int = 0


class Progress:
    def __init__(self, plan: Plan, start: Position, buffer: ShuffleBuffer[Any] | None) -> None:
        self.plan = plan
        self.start = start
        self.buffer = buffer
        self.yielded = start.yielded
        self._parts = deque([(start.part, start.samples_before_part)])

    def begin_part(self, part: int, samples_before: int) -> None:
        self._parts.append((part, samples_before))

    def position(self) -> Position:
        if self.yielded == self.start.yielded:
            return self.start
        oldest = None if self.buffer is None else self.buffer.oldest()
        while len(self._parts) > 1 and (oldest is None or self._parts[1][1] <= oldest):
            self._parts.popleft()
        return Position(self.start.epoch, self.yielded, *self._parts[0])


def to_state(plan: Plan, position: Position) -> dict[str, Any]:
    return {"version": _FORMAT_VERSION, **plan._asdict(), **position._asdict()}


def from_state(state: Mapping[str, Any], plan: Plan) -> Position:
    """Refuses a state that was taken under another plan, since it would lose or repeat samples."""
    names = ("version", *Plan._fields, *Position._fields)
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is not the state_dict() of a tffs dataset")
    if state["version"] != _FORMAT_VERSION:
        raise ValueError(f"The dataset's state has version {state['version']!r}. Upgrade tffs")
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"The dataset's state lacks {missing[0]!r}")
    if state["files"] != plan.files:
        raise ValueError("The state is of a dataset whose files have other names or sizes")
    for name, value in plan._asdict().items():
        if state[name] != value:
            raise ValueError(f"The state was saved with {name}={state[name]!r}, not {value!r}")
    position = Position(*(state[name] for name in Position._fields))
    if not all(isinstance(number, int) and number >= 0 for number in position) or (
        position.samples_before_part > position.yielded
    ):
        raise ValueError(f"The dataset's state is damaged: {position}")
    return position
