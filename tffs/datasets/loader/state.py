"""How far a Loader has come, and the state that says so. docs/stored-formats.md describes it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tffs.datasets.checks import check_same_settings, check_state_fields
from tffs.datasets.order.plan import Phase, Stretch, samples_used
from tffs.datasets.sources.source import Draw
from tffs.formats.urls import split_query

_FORMAT, _VERSION = "tffs-loader", 2
_FIELDS_OF_VERSION_1 = "dataset", "shuffle", "seed", "epoch", "stretches", "ended"
_FINGERPRINT = 12  # The digits that a dataset's name begins with.

_OTHER_DATASET = (
    "The loader's state is of another dataset: the names, sizes or order of the files differ, or "
    "the dataset's arguments, or the samples selected, as by a random_split with no seed. To start "
    "an epoch afresh, call set_epoch instead. For a changed Mixture, pass allow_changes=True"
)
_FROM_VERSION_1 = (
    ", once a Loader of the old one has loaded this older state and saved it. For .csv, .tsv or "
    ".json files, which that tffs read as lines, pass lines=True"
)


class LoaderPosition(NamedTuple):
    """A loader replaces its position in one step, so a signal handler may take a state."""

    phase: Phase
    """Its stretches are empty until a batch of it has been handed out in this epoch."""
    datasets: tuple[str, ...]
    """The name of each source that a phase has drawn from, by its number."""
    shuffle: bool
    earlier: tuple[Phase, ...] = ()
    ended: bool = False
    """Whether the last thing that happened was the end of the epoch before."""

    @property
    def epoch(self) -> int:
        return self.phase.epoch

    @property
    def used(self) -> int:
        """The samples of this epoch that all ranks have had."""
        phases = (*self.earlier, self.phase)
        return sum(samples_used(each.stretches) for each in phases if each.epoch == self.epoch)

    @property
    def left(self) -> int:
        return sum(samples for _, samples in self.phase.draws) - self.used

    def advanced(self, world_size: int, samples: int) -> "LoaderPosition":
        phase = self.phase.continued(world_size)
        *before, last = phase.stretches
        stretches = (*before, Stretch(world_size, last.taken + samples))
        return self._replace(phase=phase._replace(stretches=stretches), ended=False)

    def finished(self, world_size: int) -> "LoaderPosition":
        return self.advanced(world_size, 0).at_epoch(self.epoch + 1)._replace(ended=True)

    def at_epoch(self, epoch: int) -> "LoaderPosition":
        """The start of that epoch, or its last change of mixture. Ranks keep their shares."""
        # An unshuffled Mixture of version 1 has new samples in each epoch, and goes on so.
        stays_old = self.phase.world_sizes is None and not self.shuffle
        phase = Phase(
            self.phase.draws, epoch, (), None if stays_old else self.phase.all_world_sizes()
        )
        earlier = tuple(each for each in self.earlier if each.epoch <= epoch)
        return LoaderPosition(phase, self.datasets, self.shuffle, earlier)


def first_position(draws: Sequence[Draw], *, shuffle: bool) -> LoaderPosition:
    phase = Phase(tuple(enumerate(samples for _, samples in draws)))
    return LoaderPosition(phase, _names(draws), shuffle)


def digest(draws: Sequence[Draw]) -> str:
    return _hashed([(source.fingerprint, samples) for source, samples in draws], 16)


def to_state(position: LoaderPosition, identity: dict[str, Any]) -> dict[str, Any]:
    """`identity` has the dataset's digest and the settings that decide the order."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        **identity,
        **dict(zip(Phase._fields, _as_lists(position.phase), strict=True)),
        "ended": position.ended,
        "datasets": list(position.datasets),
        "earlier": _as_lists(position.earlier),
    }


def from_state(
    state: Mapping[str, Any], draws: Sequence[Draw], settings: dict[str, Any], allow_changes: bool
) -> LoaderPosition:
    """Refuses a state of another order, since it would lose or repeat samples."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError("This is not the state_dict() of a tffs Loader")
    shuffle, is_old = settings["shuffle"], state.get("version") == 1
    fresh = to_state(first_position(draws, shuffle=shuffle), {})
    if is_old:
        check_state_fields(state, "loader", 1, _FIELDS_OF_VERSION_1)
        state = {**fresh, **state, "world_sizes": None}
    else:
        check_state_fields(state, "loader", _VERSION, [*_FIELDS_OF_VERSION_1, *fresh])
    is_same = state["dataset"] == digest(draws)
    if not is_same and (is_old or not allow_changes):
        raise ValueError(_OTHER_DATASET + (_FROM_VERSION_1 if is_old else ""))
    check_same_settings(state, settings)
    try:
        phase, *earlier = (
            _phase(fields, len(state["datasets"]))
            for fields in [[state[name] for name in Phase._fields], *state["earlier"]]
        )
        names = tuple(map(str, state["datasets"]))
        position = LoaderPosition(phase, names, shuffle, tuple(earlier), bool(state["ended"]))
        counts = [samples for _, samples in phase.draws]
        if (position.used and position.left <= 0) or (is_same and counts != [n for _, n in draws]):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"The loader's state is damaged: {dict(state)!r:.300}") from None
    return position if is_same else _changed(position, draws)


def _phase(fields: Any, datasets: int) -> Phase:
    """Raises TypeError or ValueError for what no loader saves."""
    draws, epoch, stretches, world_sizes = fields
    draws = tuple((number, samples) for number, samples in draws)
    stretches = tuple(Stretch(*each) for each in stretches)
    positive = [epoch + 1, *(world_sizes or ()), *(number for each in stretches for number in each)]
    for number, samples in draws:
        positive += number + 1, datasets - number, samples + 1
    if not draws or not all(isinstance(number, int) and number > 0 for number in positive):
        raise ValueError
    return Phase(draws, epoch, stretches, None if world_sizes is None else tuple(world_sizes))


def _changed(position: LoaderPosition, draws: Sequence[Draw]) -> LoaderPosition:
    """The position, with a new phase for the rest of its epoch."""
    old, names, datasets = position.phase, _names(draws), list(position.datasets)
    numbers: dict[int, int] = {}
    # Two datasets' files may have the same names and sizes, so the path counts unless it has moved.
    for length in (None, _FINGERPRINT):
        for draw, name in enumerate(names):
            same = (n for n, each in enumerate(datasets) if each[:length] == name[:length])
            free = next((number for number in same if number not in numbers.values()), None)
            if draw not in numbers and free is not None:
                numbers[draw] = free
    if not numbers:
        raise ValueError("The loader's state has none of these datasets. Call set_epoch instead")
    gone = {datasets[n][_FINGERPRINT:] for n, _ in old.draws if n not in numbers.values()}
    for draw, name in enumerate(names):
        if draw not in numbers:
            if name[_FINGERPRINT:] in gone - {""}:
                raise ValueError(
                    f"The files or arguments of {draws[draw].source.name!r} differ from the "
                    "state's, so its samples would repeat. Make new files a dataset of their own. "
                    "To start it afresh, first pass the state through a Mixture without it"
                )
            numbers[draw] = len(datasets)
            datasets.append(name)
    phase = Phase(
        tuple((numbers[draw], samples) for draw, (_, samples) in enumerate(draws)),
        old.epoch,
        world_sizes=None if old.world_sizes is None else old.all_world_sizes(),
    )
    began = position.earlier[-1].epoch if position.earlier else 0
    earlier = (*position.earlier, old) if old.stretches or old.epoch > began else position.earlier
    changed = position._replace(phase=phase, datasets=tuple(datasets), earlier=earlier)
    return changed if changed.left > 0 else changed.at_epoch(old.epoch + 1)._replace(ended=True)


def _names(draws: Sequence[Draw]) -> tuple[str, ...]:
    """A hash of each source's fingerprint and then, in a Mixture, one of its path."""
    return tuple(
        _hashed(source.fingerprint, _FINGERPRINT)
        + _hashed(split_query(source.name)[0], 6 if len(draws) > 1 else 0)
        for source, _ in draws
    )


def _hashed(value: object, digits: int) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:digits]


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value
