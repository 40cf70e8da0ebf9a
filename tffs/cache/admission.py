"""Which data may displace what a full cache holds. Both tiers and the simulator follow this rule.

Eviction is least recently used. That alone never hits when epochs cycle over more than fits, and
lets one scan flush everything. So data that a full cache has not seen often enough only passes
through a small window, which serves those who read it together. A visit is a read that missed.
Reads that say that they want their data, such as a prefetch, are admitted without this trial.
"""

from collections.abc import Container
from typing import NamedTuple

WINDOW_SHARE = 0.03


class Visits(NamedTuple):
    """When data was last visited, and when before that. 0 means never, as far as is known."""

    last: int = 0
    before: int = 0


class Demand(NamedTuple):
    """What the read that fetches some blocks tells the disk tier."""

    insist: bool = False  # Admit them with no trial.
    is_samples: bool = False  # The rest of their entries will be read in this epoch too.
    unvisited: Container[int] = ()  # The blocks whose miss does not count as a visit.


def has_room(held: int, charge: int, capacity: int) -> bool:
    """Whether data is admitted with no trial. Room that an eviction left over is the window's."""
    return held + charge <= capacity * (1 - WINDOW_SHARE)


def displaces(visits: Visits, last_use: int, *, was_hit: bool) -> bool:
    """Whether data with these earlier visits takes the place of the least recently used resident.

    One visit since the resident's last use proves nothing: in shuffled epochs, the resident's own
    turn is still to come. Two show that it has missed a whole epoch. But if the data first appeared
    after the resident had been reused and then left alone, a new dataset has begun.
    """
    return (visits.before or (visits.last if was_hit else 0)) > last_use
