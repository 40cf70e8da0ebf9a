"""What a row is made of. Each module in `benchmarks.rows` defines one, named `row`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.link import SLOW_LINKS
from benchmarks.targets import Target
from benchmarks.venue import Venue

Work = Callable[[], Any]
Contender = Callable[[Venue], Work]


@dataclass(frozen=True)
class SelfTimed:
    """The result of work that had to keep its own time, in another process for example."""

    seconds: float
    result: Any = None
    # Fields of its Sample that the work measured itself.
    figures: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    title: str
    # Runs once, in the runner, before any contender.
    prepare: Callable[[Venue], None]
    # Whether a contender's result is right. Runs in its process, after the timer has stopped.
    check: Callable[[Any, Venue], bool]
    # The targets on the distant link, and those on each other link that has any.
    targets: Sequence[Target]
    link_targets: Mapping[str, Sequence[Target]] = field(default_factory=dict)
    # Above 1, times are shown per operation.
    operations: int = 1
    uses_store: bool = True
    repeats: int = 5
    contenders: dict[str, Contender] = field(default_factory=dict)

    def targets_on(self, link: str) -> Sequence[Target]:
        return self.link_targets.get(link, ()) if link not in ("distant", "") else self.targets

    def contenders_on(self, link: str) -> list[str]:
        """With those that targets name: `tffs@unhedged`, `tffs@ssl`, or `tffs@` and a link."""
        peers = [peer for target in self.targets_on(link) for peer in getattr(target, "peers", ())]
        if link in SLOW_LINKS:
            return list(dict.fromkeys([*(each.subject for each in self.targets_on(link)), *peers]))
        return list(dict.fromkeys([*self.contenders, *peers]))

    def contender(self, name: str) -> Callable[[Contender], Contender]:
        """Adds a function that sets up in a fresh process, untimed, and returns the timed work.

        Name a variant `library-variant`, since tffs's own contenders are told by their names.
        """

        def register(set_up: Contender) -> Contender:
            self.contenders[name] = set_up
            return set_up

        return register
