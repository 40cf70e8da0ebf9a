import contextlib

import pytest

from tffs.core import components_of
from tffs.core.runtime import Cancelled, Metrics, Pool, TaskGroup
from tffs.core.store import Controller, Request, Requests, RetryPolicy
from tffs.plugin import current_attempt, transient


class Trial:
    """One store under the default policy, on a clock that only sleeps and stalls move."""

    def __init__(self, clock, tasks=None, retry_time=300):
        self.clock, self.tasks, self.metrics = clock, tasks, Metrics()
        self.waits, self.timeouts = [], []
        policy = RetryPolicy(sleep=self._sleep, clock=clock)
        self.requests = Requests(
            self.metrics, policy, None, Controller(1, 1, clock), retry_time=retry_time
        )

    def run(self, errors, path="s3://b/k"):
        errors = iter(errors)

        def operation():
            self.timeouts.append(current_attempt().timeout)
            error = next(errors, None)
            if isinstance(error, TimeoutError):
                self.clock.tick(current_attempt().timeout)
            if error is not None:
                raise error
            return "done"

        return self.requests.send(Request("stat", path, tasks=self.tasks), operation)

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
    for number in range(12):
        with pytest.raises(OSError, match="Gave up"):
            trial.run(failures(100, throttled=True), f"s3://b/{number}")
    trial.waits.clear()
    for _ in range(100):
        trial.run([])
    assert trial.waits[0] > 0.1
    assert len(trial.waits) < 60


def test_a_key_that_is_always_throttled_does_not_slow_the_others(clock):
    trial = Trial(clock)
    for _ in range(3):
        with pytest.raises(OSError, match="Gave up"):
            trial.run(failures(1000, throttled=True), "s3://b/hot")
        start = clock()
        for _ in range(100):
            trial.run([])
        assert clock() - start < 0.006


def test_a_cancelled_group_makes_no_further_try(clock):
    group = TaskGroup(Pool(0), Metrics()).child()
    trial = Trial(clock, group)

    def cancel_then_fail():
        group.cancel()
        yield from failures(5)

    with pytest.raises(Cancelled):
        trial.run(cancel_then_fail())
    assert len(trial.timeouts) == 1


def test_retries_are_counted_by_cause(clock):
    trial = Trial(clock)
    kinds = [ConnectionResetError] * 3 + [TimeoutError] * 2 + [OSError]
    trial.run([transient(kind()) for kind in kinds] + failures(1, throttled=True))
    assert trial.metrics.retries == {"connection": 3, "timeout": 2, "reply": 1, "throttled": 1}


@pytest.mark.parametrize("first_answer", [[], [FileNotFoundError()]])
@pytest.mark.parametrize("kind", [ConnectionRefusedError, OSError])
def test_a_store_that_has_answered_is_waited_for_with_one_warning(
    clock, caplog, first_answer, kind
):
    trial, start = Trial(clock), clock()
    with contextlib.suppress(FileNotFoundError):
        trial.run(first_answer)
    assert trial.run(failures(55, kind)) == "done"
    assert clock() - start > 120 and max(trial.waits) <= 5
    [warning] = caplog.messages
    assert "s3://b/k is unavailable" in warning and "300 s" in warning


@pytest.mark.parametrize("kind", [ConnectionRefusedError, TimeoutError])
def test_an_outage_longer_than_retry_time_is_an_error(clock, kind):
    trial, start = Trial(clock, retry_time=600), clock()
    trial.run([])
    with pytest.raises(kind, match="Gave up"):
        trial.run(failures(1000, kind))
    assert 600 <= clock() - start <= 645


def test_each_outage_has_a_warning_of_its_own(clock, caplog):
    trial = Trial(clock)
    for errors in ([], failures(20), [], failures(20)):
        trial.run(errors)
    assert len(caplog.messages) == 2


def test_one_web_servers_answer_says_nothing_about_another(clock):
    trial = Trial(clock)
    trial.run([], "https://good.example/a")
    with pytest.raises(OSError, match="Gave up after 8 tries"):
        trial.run(failures(20), "https://typo.example/a")
    assert trial.run(failures(20), "https://good.example/b") == "done"


def test_expired_credentials_are_no_outage(clock):
    trial = Trial(clock)
    trial.run([])
    with pytest.raises(PermissionError, match="Gave up after 8 tries"):
        trial.run(failures(20, PermissionError))


def fail_always(operation, path):
    raise transient(OSError("failed"))


def test_optional_work_gives_up_after_three_tries_and_other_work_still_waits(make_fs, clock, spy):
    fs = make_fs(retry=RetryPolicy(sleep=clock.tick, clock=clock), retry_time=300)
    location = components_of(fs).locate(spy.put("a", b"a"))
    location.stat()
    spy.before, start = fail_always, clock()
    with pytest.raises(OSError, match="Gave up after 3 tries"):
        location.with_few_tries().stat(fresh=True)
    assert clock() - start < 1
    with pytest.raises(OSError, match="Gave up"):
        location.stat(fresh=True)
    assert clock() - start > 300


def test_a_store_that_another_process_has_reached_is_waited_for(make_fs, clock, spy):
    fs = make_fs(retry=RetryPolicy(sleep=clock.tick, clock=clock), retry_time=300)
    store, path = components_of(fs).locate(spy.put("a", b"a"))
    assert not store.has_answered(path)
    store.mark_answered(path)
    spy.before, start = fail_always, clock()
    with pytest.raises(OSError, match="Gave up"):
        store.stat(path)
    assert clock() - start > 300
