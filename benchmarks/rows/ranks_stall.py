"""How long training stands still for a run's second background save of 400 MB by two ranks."""

from collections.abc import Callable
from functools import partial

from benchmarks.row import Row, Work
from benchmarks.rows import _ranks
from benchmarks.targets import Within
from benchmarks.venue import Venue

NAME = "saved"


def starting(make: Callable[[Venue], _ranks.Library], venue: Venue) -> tuple[Work, _ranks.Check]:
    library, url = make(venue), venue.url(NAME)
    library.start_save(f"{url}/0", _ranks.sharded_state(zeros=True))()
    state = _ranks.sharded_state()
    return partial(library.start_save, f"{url}/1", state), partial(_ranks.was_saved, venue, NAME)


def copying(venue: Venue) -> tuple[Work, _ranks.Check]:
    """Into memory that has been used before."""
    source, target = _ranks.sharded_state(), _ranks.sharded_state(zeros=True)
    pairs = [(target[name].to_local(), source[name].to_local()) for name in source]
    return lambda: [to.copy_(each) for to, each in pairs], partial(_ranks.holds_the_state, target)


SET_UPS = {
    "tffs": partial(starting, _ranks.tffs_library),
    "s3torchconnector": partial(starting, _ranks.s3torchconnector_library),
    "floor-copy": copying,
}

row = Row(
    title="Two ranks start a background save of 400 MB",
    prepare=lambda venue: None,
    check=lambda check, venue: check(),
    targets=[Within(1.3, ["floor-copy"])],
    contenders={
        name: partial(_ranks.on_ranks, _ranks.SAVERS, set_up) for name, set_up in SET_UPS.items()
    },
)
