import pytest

from tffs.plugin import current_attempt, path_error, transient


def test_only_an_error_marked_transient_is_tried_again(spy, make_fs):
    path, timeouts = spy.put("f", b"data"), []

    def stall_twice(operation, path):
        timeouts.append(current_attempt().timeout)
        if len(timeouts) <= 2:
            raise transient(path_error(TimeoutError, path))

    spy.before = stall_twice
    assert make_fs().read_bytes(path) == b"data"
    assert timeouts[0] < timeouts[1] < timeouts[2]

    def fail(operation, path):
        raise path_error(TimeoutError, path)

    spy.before = fail
    with pytest.raises(TimeoutError):
        make_fs().read_bytes(path)
    assert len(spy.requests) == 4


def test_a_plugin_can_count_its_own_requests(spy, make_fs):
    def send_three(operation, path):
        current_attempt().requests += 3

    spy.before = send_three
    fs = make_fs()
    fs.stat(spy.put("f", b""))
    assert fs.metrics()["requests"] == 3
