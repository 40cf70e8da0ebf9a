"""A handler may write to S3 whatever its own thread was setting up."""

import datetime
import signal
import sys
import threading
import traceback

import boto3
import pytest
from botocore.credentials import DeferredRefreshableCredentials

from tests.support import faults
from tests.support.hostile import HostileProxy
from tests.support.programs import output_of
from tests.support.waiting import until

TWO_PARTS = bytes((5 << 20) + 1)


@pytest.mark.parametrize(
    ("transport", "kind", "moment"),
    [
        ("auto", ConnectionResetError, "reply"),
        ("auto", TimeoutError, "body"),
        ("boto3", ConnectionResetError, "reply"),
    ],
)
def test_a_handlers_error_is_not_taken_for_the_networks(bucket, make_fs, transport, kind, moment):
    bucket.put("f", bytes(1000))
    error = kind("The step is over its time")

    def give_up(*_):
        raise error

    def interrupt(exchange):
        if moment == "body":
            exchange.write(exchange.head_of(exchange.forward()) + bytes(10))
        until(lambda: is_receiving(moment))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        faults.stall(exchange)

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with HostileProxy(bucket.server) as proxy:
            options = bucket.options(endpoint_url=proxy.endpoint, transport=transport)
            fs = make_fs(options=options)
            fs.stat(f"{bucket.url}/f")  # The next request reuses the connection.
            proxy.script(interrupt, on="GetObject")
            with pytest.raises(kind) as caught:
                fs.read_bytes(f"{bucket.url}/f")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert caught.value.args == error.args


def is_receiving(moment):
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
    # Any earlier, and urllib3 may still be sending, where it ignores a reset.
    wanted = {"reply": {"_receive_head", "_read_status"}, "body": {"_receive"}}[moment]
    return not wanted.isdisjoint(frame.name for frame in stack)


def test_a_signal_during_the_imports_of_a_first_use(bucket):
    source = """
        names = "tffs.core.store", "tffs_s3.session.client", "botocore.client", "s3transfer"

        class Interrupter:
            def find_spec(self, name, *_):
                if name in names:
                    signal.raise_signal(signal.SIGTERM)

        def save(*_):
            tffs.write_bytes(f"{path}/{next(count)}", b"saved")

        count = iter(range(9))
        signal.signal(signal.SIGTERM, save)
        sys.meta_path.insert(0, Interrupter())
        tffs.write_bytes(f"{path}/main", b"abc")
    """
    output_of(source, bucket.url, bucket.server.environment)
    assert {"0", "main"} <= set(bucket.keys())


@pytest.mark.timeout(30)
@pytest.mark.parametrize("moment", ["session", "client", "search", "refresh"])
def test_a_signal_during_a_step_of_setting_up(bucket, make_fs, moment):
    pending = {moment}

    def reach(step):
        if step in pending:
            pending.clear()
            signal.raise_signal(signal.SIGUSR1)

    def refresh():
        reach("refresh")
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        return {"access_key": "a", "secret_key": "s", "token": "t", "expiry_time": str(expiry)}

    def session():
        reach("session")
        made, keys = boto3.Session(), DeferredRefreshableCredentials(refresh, "test")
        made.events.register("creating-client-class", lambda **_: reach("client"))
        made.get_credentials = lambda: reach("search") or keys
        return made

    options = {"session": session, "endpoint_url": bucket.server.endpoint, "part_size": 5 << 20}
    fs = make_fs(options={"s3": options})
    before = signal.signal(signal.SIGUSR1, lambda *_: fs.write_bytes(f"{bucket.url}/s", TWO_PARTS))
    try:
        fs.write_bytes(f"{bucket.url}/main", b"abc")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (bucket.get("s"), bucket.get("main")) == (TWO_PARTS, b"abc")
