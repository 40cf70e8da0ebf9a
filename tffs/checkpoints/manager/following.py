"""Polls a run's directory for new steps."""

import time
from collections.abc import Iterator

from tffs.checkpoints.manager.step_files import StepFiles

# A follower sleeps for a tenth of the time that it has waited so far, within these seconds.
_SLEEPS, _SLEEPS_FOR_LATEST = (0.1, 5.0), (0.02, 0.25)


def follow_steps(files: StepFiles, *, latest: bool, timeout: float) -> Iterator[int]:
    poll = _NewestStep(files).poll if latest else _EveryStep(files).poll
    shortest, longest = _SLEEPS_FOR_LATEST if latest else _SLEEPS
    since = time.monotonic()
    while True:
        is_quiet = True
        for step in poll():
            yield step
            is_quiet, since = False, time.monotonic()
        if is_quiet:
            if (waited := time.monotonic() - since) >= timeout:
                return
            time.sleep(min(max(waited / 10, shortest), longest, timeout - waited))


class _EveryStep:
    def __init__(self, files: StepFiles) -> None:
        self._files = files
        self._given: dict[int, str] = {}  # The version of each yielded step's manifest.

    def poll(self) -> Iterator[int]:
        steps = self._files.look().steps
        new = sorted(n for n, stat in steps.items() if self._given.get(n) != stat.version)
        for step in new:
            # A step may be pruned or replaced while the caller works on those before it.
            stat = steps[step] if step == new[0] else self._files.manifest(step).find(fresh=True)
            if stat is not None:
                self._given[step] = stat.version
                yield step


class _NewestStep:
    """A long run has a hint that names its newest step. A listing settles whatever is in doubt."""

    def __init__(self, files: StepFiles) -> None:
        self._files = files
        self._given = -1, ""  # The last step, with the version of its manifest.
        self._polls_to_listing = 0

    def poll(self) -> Iterator[int]:
        newest = (self._hinted() if self._polls_to_listing else None) or self._listed()
        if newest is not None and newest[0] < self._given[0]:
            newest = self._listed()  # A rewind, unless a step was pruned while it looked.
        if newest is not None and newest != self._given:
            self._given = newest
            yield newest[0]

    def _hinted(self) -> tuple[int, str] | None:
        self._polls_to_listing -= 1
        for step in sorted(self._files.read_hint(), reverse=True):
            if stat := self._files.manifest(step).find(fresh=True):
                return step, stat.version
        return None

    def _listed(self) -> tuple[int, str] | None:
        listing = self._files.look()
        # For a saver that leaves the hint as it was. The longer the listing, the rarer it is.
        self._polls_to_listing = len(listing.data) if listing.has_hint else 0
        step = max(listing.steps, default=None)
        return None if step is None else (step, listing.steps[step].version)
