"""The checks of arguments and saved states that several datasets share."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any


def at_least(least: int, value: int, name: str) -> int:
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}")
    return number


def check_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("Pass rank and world_size together, or neither")
    if not 0 <= operator.index(rank) < operator.index(world_size):
        raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")
    return int(rank), int(world_size)


def check_state_fields(
    state: Mapping[str, Any], owner: str, version: int, names: Iterable[str]
) -> None:
    if state.get("version") != version:
        raise ValueError(f"The {owner}'s state has version {state.get('version')!r}. Upgrade tffs")
    if missing := [name for name in names if name not in state]:
        raise ValueError(f"The {owner}'s state lacks {missing[0]!r}")


def check_same_settings(state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Other settings give another order, in which the state would lose or repeat samples."""
    for name, value in settings.items():
        if state[name] != value:
            raise ValueError(f"The state was saved with {name}={state[name]!r}, not {value!r}")
