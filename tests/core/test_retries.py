import threading

import pytest

from tffs.core.cancellation import Cancelled, Scope
from tffs.core.metrics import Counters
from tffs.core.retries import Pacer, Retrier, RetryPolicy
from tffs.plugin import DIRECTORY, Download, current_attempt, transient


class Trial:
    """A retrier under the default policy, on a clock that only sleeps and stalls move."""

    def __init__(self, clock, scope=None):
        self.clock, self.scope = clock, scope
        self.waits, self.timeouts, self.pacer = [], [], Pacer()

    def run(self, errors):
        errors = iter(errors)

        def operation():
            self.timeouts.append(current_attempt().timeout)
            error = next(errors, None)
            if isinstance(error, TimeoutError):
                self.clock.tick(current_attempt().timeout)
            if error is not None:
                raise error
            return "done"

        policy = RetryPolicy(sleep=self._sleep, clock=self.clock)
        return Retrier(policy, self.pacer, Counters(), self.scope).call(operation)

    def _sleep(self, seconds):
        self.waits.append(seconds)
        self.clock.tick(seconds)


def failures(count, kind=OSError, *, throttled=False):
    return [transient(kind("failed"), throttled=throttled) for _ in range(count)]


def test_waits_double_with_jitter_and_end_within_ten_seconds(clock):
    first, second = Trial(clock), Trial(clock)
    for trial in (first, second):
        with pytest.raises(OSError, match="Gave up after 8 tries"):
            trial.run(failures(100))
        assert all(0.5 <= wait / (0.075 * 2**n) <= 1 for n, wait in enumerate(trial.waits))
        assert 4 < sum(trial.waits) < 10
    assert first.waits != second.waits


def test_an_error_that_is_not_transient_gets_one_try(clock):
    trial = Trial(clock)
    with pytest.raises(PermissionError):
        trial.run([PermissionError()])
    assert (len(trial.timeouts), trial.waits) == (1, [])


def test_stalls_get_longer_timeouts_and_end_within_the_stated_time(clock):
    trial, start = Trial(clock), clock()
    with pytest.raises(TimeoutError):
        trial.run(failures(100, TimeoutError))
    assert trial.timeouts == [5, 10, 20, 30, 30, 30][: len(trial.timeouts)]
    assert 90 < clock() - start < 130


def test_throttling_earns_more_tries_even_among_other_errors(clock):
    assert Trial(clock).run(failures(10, throttled=True) + failures(1)) == "done"
    with pytest.raises(OSError, match="Gave up after 16 tries"):
        Trial(clock).run(failures(100, throttled=True))


def test_sustained_throttling_slows_later_requests_until_it_ends(clock):
    trial = Trial(clock)
    trial.run(failures(12, throttled=True))
    trial.waits.clear()
    for _ in range(100):
        trial.run([])
    assert trial.waits[0] > 0.1
    assert len(trial.waits) < 60


def test_a_cancelled_scope_makes_no_further_try(clock):
    scope = Scope()
    trial = Trial(clock, scope)

    def cancel_then_fail():
        scope.cancel()
        yield from failures(5)

    with pytest.raises(Cancelled):
        trial.run(cancel_then_fail())
    assert len(trial.timeouts) == 1


def test_cancel_returns_only_once_no_transfer_can_write():
    entered, interrupted, buffer = threading.Event(), threading.Event(), bytearray(1)

    class Blocked(Download):
        def readinto(self, view):
            entered.set()
            assert interrupted.wait(10)
            view[0] += 1
            return 1

        def interrupt(self):
            interrupted.set()

    scope, download = Scope(), Blocked(DIRECTORY, None)
    threading.Thread(target=scope.receive, args=(download, memoryview(buffer))).start()
    assert entered.wait(10)
    scope.cancel()
    assert buffer == b"\1"
    with pytest.raises(Cancelled):
        scope.receive(download, memoryview(buffer))
    assert buffer == b"\1"
