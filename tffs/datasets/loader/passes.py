"""Where a Loader's next pass begins, and which pass its state follows.

A pass left after one batch is a look, as in `next(iter(loader))`, and counts only while it is open.
A pass inside another is a whole epoch of its own, and the state then goes back to the outer one.
"""

from dataclasses import dataclass
from typing import Any

from tffs.datasets.loader.state import LoaderPosition

# More looks in a row mean a loop that trains on `next(iter(loader))`, which needs new batches.
_FREE_LOOKS = 3


@dataclass(eq=False)
class Pass:
    start: LoaderPosition
    position: LoaderPosition
    choice: "_Choice"
    outer: "Pass | None"
    batches: int = 0
    inner_passes: int = 0
    is_idle: bool = False
    """Whether a pass has run inside this one since its last batch."""
    is_missing_from_state: bool = False
    """Whether a state was taken that counts another pass in place of this one."""


@dataclass(eq=False)
class _Choice:
    """What `set_epoch` or `load_state_dict` asked for, and what ended passes have made of it."""

    position: LoaderPosition
    loads: int
    """How many states the loader had loaded by then."""
    number: int = 0
    """Counts choices and failed passes. Ranks with the same count must have the same passes."""
    is_loaded: bool = False
    """Whether `position` is still that of a loaded state."""
    is_over: bool = False
    """Whether `set_epoch` chose the epoch that such a state had ended."""
    looks: int = 0


class Passes:
    """Each change leaves `position` right at every step, so a signal handler may take a state."""

    def __init__(self, start: LoaderPosition) -> None:
        self._shuffle = start.shuffle
        self._choice = _Choice(start, 0)
        self._open: tuple[Pass, ...] = ()  # The last to hand out a batch comes last.
        self._overtaken: tuple[Pass, ...] = ()  # Open, but taken for looks when another ended.

    @property
    def position(self) -> LoaderPosition:
        followed = self._running() or self._open
        return followed[-1].position if followed else self._choice.position

    @property
    def upcoming(self) -> LoaderPosition:
        """Where the next batch comes from."""
        return self.position if self._open else self._next_start()

    def save(self) -> LoaderPosition:
        for each in self._overtaken:
            each.is_missing_from_state = True
        return self.position

    def skip(self, position: LoaderPosition) -> None:
        """Like `load`, but the pass that the state follows goes on from there."""
        followed = (self._running() or self._open)[-1:]
        self.load(position)
        for each in followed:
            each.position, each.choice = position, self._choice

    def load(self, position: LoaderPosition) -> None:
        last = self._choice
        self._choice = _Choice(position, last.loads + 1, last.number + 1, is_loaded=True)
        self._open = ()

    def set_epoch(self, epoch: int, *, may_go_back: bool) -> None:
        choice, position = self._choice, self._choice.position
        is_loaded = choice.is_loaded and not self._running()
        choice.is_over = is_loaded and position.ended and epoch == position.epoch - 1
        if not (is_loaded and (epoch == position.epoch or choice.is_over)):
            if is_loaded and epoch < position.epoch and not may_go_back:
                raise ValueError(
                    f"set_epoch({epoch}) would repeat epochs, since the loaded state is in epoch "
                    f"{position.epoch}. Start the loop at state['epoch'], or load no state"
                )
            self._choice = _Choice(self.position.at_epoch(epoch), choice.loads, choice.number + 1)
        self._open = ()

    def begin(self) -> Pass | None:
        """None if the pass is to have no batches."""
        choice, start = self._choice, self._next_start()
        if choice.is_over:
            choice.is_over = False
            return None
        outer = next((each for each in self._running() if each.choice is choice), None)
        if outer:
            start = outer.start.at_epoch(outer.start.epoch + outer.inner_passes + 1)
        return Pass(start, start, choice, outer)

    def advance(self, own: Pass, position: LoaderPosition) -> None:
        """The pass is about to hand out a batch."""
        if own.choice.loads != self._choice.loads:
            raise RuntimeError(
                "load_state_dict came in the middle of this pass, which would go on from the old "
                "place. Leave the loop, and iterate over the loader again"
            )
        if own.batches == 1 and own.is_missing_from_state:
            raise RuntimeError(
                "Another pass ran during this one's first batch, and the state that was taken "
                "after it would skip samples. Use a second loader for that pass"
            )
        others = tuple(each for each in self._open if each is not own)
        if self._shuffle and own.batches == 1:
            for other in self._running():
                if (other.start, other.choice) == (own.start, own.choice):
                    raise RuntimeError(
                        "Two passes side by side would give the same batches. Make two loaders, "
                        "with different seeds"
                    )
        own.position, own.batches, own.is_idle = position, own.batches + 1, False
        self._open = (*others, own)

    def end(self, own: Pass, *, was_left: bool) -> None:
        """`was_left` says that the loop stopped asking, and neither ran out nor failed."""
        if own not in self._open:
            return
        place = self._open.index(own)
        earlier, later = self._open[:place], self._open[place + 1 :]
        if own.choice is self._choice and self._counts(own, was_left):
            self._choice.position = own.position
            self._choice.is_loaded, self._overtaken, earlier = False, earlier, ()
        self._open = earlier + later
        own.choice.number += not was_left and own.position.epoch == own.start.epoch

    def __getstate__(self) -> dict[str, Any]:
        # The iterators stay behind, so in a copy their passes have been left.
        choice = _Choice(self.position, 0) if self._running() else self._choice
        return {**vars(self), "_choice": choice, "_open": (), "_overtaken": ()}

    def _next_start(self) -> LoaderPosition:
        start = self._choice.position
        if start.phase.stretches and not (self._shuffle or self._choice.is_loaded):
            # An evaluation that was cut short must see the same samples next time.
            return start.at_epoch(start.epoch + 1)
        return start

    def _running(self) -> tuple[Pass, ...]:
        return tuple(each for each in self._open if each.batches > 1)

    def _counts(self, own: Pass, was_left: bool) -> bool:
        is_look = own.batches == 1 and was_left
        if own.outer and own.outer in self._open:
            if is_look:
                return False
            # An outer pass that sits through two others is only an iterator that someone kept.
            was_idle, own.outer.is_idle = own.outer.is_idle, True
            own.outer.inner_passes += 1
            return was_idle
        self._choice.looks = self._choice.looks + 1 if is_look else 0
        return not is_look or (self._shuffle and self._choice.looks > _FREE_LOOKS)
