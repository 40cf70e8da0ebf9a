import base64
import contextlib
import logging
import pickle
import socket
import traceback

import pytest

import tffs
from tests.support import faults
from tests.support.hostile import HostileProxy
from tests.support.wire import raises_naming
from tffs.core.store import RetryPolicy

SECRET, TOKEN, CUSTOMER_KEY = "hidden-secret-key", "hidden-session-token", b"hidden-k" * 4
PATH = "s3://bucket/f"


def each_call(fs, path):
    yield lambda: fs.read_bytes(path)
    yield lambda: fs.stat(path)
    yield lambda: fs.listdir(path)
    yield lambda: fs.write_bytes(path, b"abc")


def assert_all_fail(fs, kind, match, path=PATH):
    """Each call raises `kind`, which pickles and gives no secret away."""
    for call in each_call(fs, path):
        with raises_naming(kind, path, match) as caught:
            call()
        error = caught.value
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (kind, str(error))
        shown = "".join(traceback.format_exception(error))
        while error is not None:
            shown += f"{error!r} {vars(error)}"
            error = error.__cause__
        assert "hidden-" not in shown
        assert base64.b64encode(CUSTOMER_KEY).decode() not in shown


def test_a_missing_file_or_bucket(bucket, make_fs, transport):
    fs = make_fs(options=bucket.options(transport=transport))
    with raises_naming(FileNotFoundError, f"{bucket.url}/f", "No such file"):
        fs.read_bytes(f"{bucket.url}/f")
    assert_all_fail(fs, FileNotFoundError, None, "s3://no-such-bucket/f")
    with raises_naming(FileNotFoundError, "s3://no-such-bucket/f", "bucket does not exist"):
        fs.read_bytes("s3://no-such-bucket/f")


def test_denied_access_is_never_missing_and_quotes_no_secret(plain_proxy, connect, caplog):
    caplog.set_level(logging.INFO)

    def quote_the_request(exchange):
        quoted = f"{SECRET} {exchange.request.headers}"
        faults.refuse(403, "AccessDenied", quoted)(exchange)

    plain_proxy.script(quote_the_request, times=None)
    keys = {"aws_secret_access_key": SECRET, "aws_session_token": TOKEN}
    fs = connect(plain_proxy, **keys, extra_args={"SSECustomerKey": CUSTOMER_KEY})
    assert_all_fail(fs, PermissionError, "403 AccessDenied")
    with raises_naming(PermissionError, PATH):
        fs.exists(PATH)
    assert "hidden-" not in repr(fs) + caplog.text


def test_no_credentials_until_there_are_some(bucket, make_fs, transport, monkeypatch):
    fs = make_fs(options={"s3": {"endpoint_url": bucket.server.endpoint, "transport": transport}})
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        assert_all_fail(fs, PermissionError, "No AWS credentials.*anonymous")
    assert fs.read_bytes(bucket.put("f", b"abc")) == b"abc"


def test_the_rest_of_a_write_that_was_given_up_is_never_delivered(make_fs, transport, monkeypatch):
    def look_up(host, port, timeout):  # With no deadline, which a busy machine could miss.
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    monkeypatch.setattr("tffs_s3.http.sockets._look_up", look_up)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        options = {"s3": {"endpoint_url": endpoint, "transport": transport}}
        fs = make_fs(options=options, retry=RetryPolicy(tries=1, first_timeout=0.1))
        with raises_naming(TimeoutError, PATH):
            fs.write_bytes(PATH, bytes(100_000))
        received = 0
        with deaf.accept()[0] as late, contextlib.suppress(ConnectionResetError):
            while data := late.recv(1 << 16):
                received += len(data)
        assert received < 100_000


def test_a_refused_connection_names_the_endpoint(make_fs, transport):
    place = "127.0.0.1:1"
    fs = make_fs(options={"s3": {"endpoint_url": f"http://{place}", "transport": transport}})
    try:
        raise TimeoutError("What the caller is handling has no bearing on it")
    except TimeoutError:
        assert_all_fail(fs, ConnectionRefusedError, place)


@pytest.mark.parametrize(
    ("variable", "value", "kind", "match"),
    [
        ("AWS_PROFILE", "absent", OSError, "absent"),
        ("AWS_DEFAULT_REGION", "us east", OSError, "us east"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", OSError, "Invalid endpoint"),
        ("AWS_ENDPOINT_URL", f"http://me:{SECRET}@127.0.0.1:1", OSError, "password"),
        ("AWS_SESSION_TOKEN", f"{TOKEN}\n", PermissionError, "line break"),
        ("AWS_SECRET_ACCESS_KEY", "", PermissionError, "Partial credentials"),
    ],
    ids=["profile", "region", "endpoint", "password", "line break", "half a key"],
)
def test_a_bad_variable(make_fs, transport, monkeypatch, variable, value, kind, match):
    monkeypatch.setenv(variable, value)
    assert_all_fail(make_fs(options={"s3": {"transport": transport}}), kind, match)


def test_a_garbled_credentials_file_is_named_and_not_quoted(make_fs, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text(f"[default]\n{SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    assert_all_fail(make_fs(), OSError, "parse.*keys")


def test_a_certificate_is_checked_and_a_bad_one_is_not_retried(bucket, connect, tmp_path):
    path, not_a_bundle = bucket.put("f", b"abc"), tmp_path / "bundle"
    not_a_bundle.write_text("text")
    with (
        HostileProxy(bucket.server, tls=True) as proxy,
        HostileProxy(bucket.server, tls=True, names=["other.test"]) as misnamed,
    ):
        for fs, match in (
            (connect(proxy, verify=misnamed.ca_file), "not trusted"),
            (connect(misnamed), "not trusted.*127.0.0.1"),
            (connect(proxy, verify=not_a_bundle), "cannot load the CA bundle"),
        ):
            assert_all_fail(fs, ConnectionError, match, path)
            assert fs.metrics()["retries"] == 0
        assert proxy.requests == misnamed.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint": SECRET},
        {"endpoint_url": "localhost:9000"},
        {"endpoint_url": "http://localhost:port"},
        {"endpoint_url": f"https://me:{SECRET}@localhost"},
        {"aws_secret_access_key": SECRET},
        {"aws_session_token": TOKEN},
        {"aws_secret_access_key": f"{SECRET}\n", "aws_access_key_id": "id"},
        {"anonymous": "yes"},
        {"addressing_style": "host"},
        {"verify": "/no/such/bundle"},
        {"part_size": 1 << 20},
        {"transport": "fast"},
        {"session": "default"},
        {"session": dict, "profile_name": "other"},
        {"config": {"proxy": SECRET}},
        {"extra_args": {"SSEKey": SECRET}},
        {"extra_args": {"ContentType": "a\r\nb"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named_at_once_without_its_value(options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        tffs.FileSystem(options={"s3": options})
    assert "hidden-" not in str(caught.value)


def test_a_bad_url_or_version_is_never_sent(plain_proxy, connect):
    fs = connect(plain_proxy)
    for path in ("s3:///f", "s3://a b/f", "s3://bucket/\udc80"):
        with pytest.raises(ValueError, match="s3://"):
            fs.read_bytes(path)
    with raises_naming(OSError, f"s3://bucket/{'é' * 513}", "1024 bytes"):
        fs.read_bytes(f"s3://bucket/{'é' * 513}")
    assert plain_proxy.requests == []
    plain_proxy.script(faults.refuse(403, "AccessDenied"), times=None)
    with raises_naming(tffs.FileChangedError, PATH):
        fs.write_bytes(PATH, b"", if_version="a\r\nx-amz-acl: public-read")
    assert plain_proxy.seen("PutObject") == []
