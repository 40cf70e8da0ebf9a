"""How far a Loader has come, and the state that says so. docs/stored-formats.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tffs.datasets.planning import Stretch

_FORMAT, _VERSION = "tffs-loader", 1


class Position(NamedTuple):
    """Replaced in one step, so that a signal handler may take a state at any time."""

    epoch: int
    stretches: tuple[Stretch, ...] = ()
    """Empty until a batch of the epoch has been handed out."""

    ended: bool = False
    """Whether the last thing that happened was the end of the epoch before."""

    def advanced(self, world_size: int, samples: int) -> "Position":
        *earlier, last = self.continued(world_size)
        return Position(self.epoch, (*earlier, Stretch(world_size, last.taken + samples)))

    def finished(self) -> "Position":
        return Position(self.epoch + 1, ended=True)

    def continued(self, world_size: int) -> tuple[Stretch, ...]:
        """The stretches, ending with one of this world size."""
        if self.stretches and self.stretches[-1].world_size == world_size:
            return self.stretches
        return (*self.stretches, Stretch(world_size, 0))


def to_state(position: Position, identity: dict[str, Any]) -> dict[str, Any]:
    """`identity` has all that decides the order, but for the position."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        **identity,
        "epoch": position.epoch,
        "stretches": list(map(list, position.stretches)),
        "ended": position.ended,
    }


def from_state(state: Mapping[str, Any], identity: dict[str, Any], samples: int) -> Position:
    """Refuses a state of another order, since it would lose or repeat samples."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("This is not the state_dict() of a tffs Loader")
    if state.get("version") != _VERSION:
        raise ValueError(f"The loader's state has version {state.get('version')!r}. Upgrade tffs")
    if missing := [name for name in to_state(Position(0), identity) if name not in state]:
        raise ValueError(f"The loader's state lacks {missing[0]!r}")
    if state["dataset"] != identity["dataset"]:
        raise ValueError(
            "The loader's state is of another dataset: the names, sizes or order of the files "
            "differ, or the dataset's arguments. To start an epoch afresh, call set_epoch instead"
        )
    for name, value in identity.items():
        if state[name] != value:
            raise ValueError(f"The state was saved with {name}={state[name]!r}, not {value!r}")
    try:
        stretches = tuple(Stretch(*each) for each in state["stretches"])
        numbers = [state["epoch"] + 1, *(number for each in stretches for number in each)]
        is_sound = all(isinstance(number, int) and number > 0 for number in numbers)
    except TypeError:
        is_sound = False
    if not is_sound or used(stretches) >= max(samples, 1):
        raise ValueError(f"The loader's state is damaged: {dict(state)!r:.300}")
    return Position(state["epoch"], stretches, bool(state["ended"]))


def used(stretches: Iterable[Stretch]) -> int:
    """The samples that all ranks have had."""
    return sum(world_size * taken for world_size, taken in stretches)
