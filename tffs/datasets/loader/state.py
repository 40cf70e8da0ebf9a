"""How far a Loader has come, and the state that says so. docs/stored-formats.md describes it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tffs.datasets.checks import check_same_settings, check_state_fields
from tffs.datasets.order.plan import Stretch, samples_used

_FORMAT, _VERSION = "tffs-loader", 1


class LoaderPosition(NamedTuple):
    """A loader replaces its position in one step, so a signal handler may take a state."""

    epoch: int
    stretches: tuple[Stretch, ...] = ()
    """Empty until a batch of the epoch has been handed out."""

    ended: bool = False
    """Whether the last thing that happened was the end of the epoch before."""

    def advanced(self, world_size: int, samples: int) -> "LoaderPosition":
        *earlier, last = self.continued(world_size)
        return LoaderPosition(self.epoch, (*earlier, Stretch(world_size, last.taken + samples)))

    def finished(self) -> "LoaderPosition":
        return LoaderPosition(self.epoch + 1, ended=True)

    def continued(self, world_size: int) -> tuple[Stretch, ...]:
        """The stretches, ending with one of this world size."""
        if self.stretches and self.stretches[-1].world_size == world_size:
            return self.stretches
        return (*self.stretches, Stretch(world_size, 0))


def to_state(position: LoaderPosition, identity: dict[str, Any]) -> dict[str, Any]:
    """`identity` has the dataset's fingerprint and the settings that decide the order."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        **identity,
        "epoch": position.epoch,
        "stretches": list(map(list, position.stretches)),
        "ended": position.ended,
    }


def from_state(state: Mapping[str, Any], identity: dict[str, Any], samples: int) -> LoaderPosition:
    """Refuses a state of another order, since it would lose or repeat samples."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("This is not the state_dict() of a tffs Loader")
    check_state_fields(state, "loader", _VERSION, to_state(LoaderPosition(0), identity))
    if state["dataset"] != identity["dataset"]:
        raise ValueError(
            "The loader's state is of another dataset: the names, sizes or order of the files "
            "differ, or the dataset's arguments. To start an epoch afresh, call set_epoch instead"
        )
    check_same_settings(state, identity)
    try:
        stretches = tuple(Stretch(*each) for each in state["stretches"])
        numbers = [state["epoch"] + 1, *(number for each in stretches for number in each)]
        is_sound = all(isinstance(number, int) and number > 0 for number in numbers)
    except TypeError:
        is_sound = False
    if not is_sound or samples_used(stretches) >= max(samples, 1):
        raise ValueError(f"The loader's state is damaged: {dict(state)!r:.300}")
    return LoaderPosition(state["epoch"], stretches, bool(state["ended"]))
