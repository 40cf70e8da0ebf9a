"""What the `gil_` rows share. Each repeats another row's work, but times it in another way.

tffs's time is the CPU time for which it holds the GIL, and no number of cores makes one process
faster than that. The peer's time is all of its CPU time. So their ratio is the number of the peer's
cores that one process of tffs can match.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks import gil
from benchmarks.row import Row, SelfTimed, Work
from benchmarks.rows import load_row
from benchmarks.targets import FAST_TLS_PAYS, Faster
from benchmarks.venue import Venue

_METER = "gil_meter.so"


def ceiling_row(name: str, peer: str, *, cores: float, floors: Sequence[str] = ()) -> Row:
    """The target is for the tls link. `floors` are timed as tffs is."""
    work = load_row(name)

    def prepare(venue: Venue) -> None:
        gil.build_meter(venue.scratch / _METER)
        work.prepare(venue)

    def contender(contender: str, clock: Callable[[], float], venue: Venue) -> Work:
        meter = venue.scratch / _METER
        return partial(gil.run_metered, meter, _time, name, contender, clock, venue)

    return Row(
        title=f"{work.title}: tffs's time with the GIL, and the peer's CPU time",
        prepare=prepare,
        check=lambda is_right, venue: is_right,
        targets=[],
        link_targets={"tls": [Faster(cores, [peer]), FAST_TLS_PAYS]},
        contenders={
            **{each: partial(contender, each, gil.gil_seconds) for each in ("tffs", *floors)},
            peer: partial(contender, peer, time.process_time),
        },
    )


def _time(name: str, contender: str, clock: Callable[[], float], venue: Venue) -> SelfTimed:
    row = load_row(name)
    work = row.contenders[contender](venue)
    start = clock()
    result = work()
    seconds = clock() - start
    return SelfTimed(seconds, row.check(result, venue))
