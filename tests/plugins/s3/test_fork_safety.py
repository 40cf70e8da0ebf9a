import os
import socket
import subprocess
import sys
import threading

import botocore.credentials
import pytest

from tests.support.hostile import HostileProxy
from tests.support.wire import raises_naming
from tffs._interpreter import forks
from tffs.core.store import RetryPolicy
from tffs_s3.http import sockets


def assert_forks_are_let_through():
    """What a fork does first, which waits for 10 s if a thread holds forks off all the while."""
    forks._before_fork()
    holders = list(forks._holders.copy().values())
    forks._in_parent()
    assert holders == []


def test_a_stalled_handshake_ends_and_holds_no_fork(make_fs, transport):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"https://127.0.0.1:{silent.getsockname()[1]}"
        options = {"s3": {"endpoint_url": endpoint, "transport": transport}}
        once = RetryPolicy(tries=1, first_timeout=30)
        fs, errors = make_fs(options=options, retry=once), []

        def read():
            with pytest.raises(ConnectionError) as caught:
                fs.read_bytes("s3://bucket/f")
            errors.append(caught.value)

        reader = threading.Thread(target=read)
        reader.start()
        with silent.accept()[0] as accepted:
            assert accepted.recv(1)
            assert_forks_are_let_through()
        reader.join()
        assert len(errors) == 1
        fs = make_fs(options=options, retry=RetryPolicy(tries=1, first_timeout=0.05))
        with raises_naming(TimeoutError, "s3://bucket/f"):
            fs.read_bytes("s3://bucket/f")


def test_a_stalled_lookup_ends(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait(60))
    with pytest.raises(TimeoutError):
        sockets.connect("store.test", 80, 0.01)
    released.set()


def test_a_slow_search_for_credentials_holds_no_fork(bucket, make_fs, monkeypatch):
    load, held = botocore.credentials.EnvProvider.load, []

    def load_and_look(provider):
        held.append(threading.get_ident() in forks._holders.copy().values())
        return load(provider)

    path = bucket.put("f", b"abc")
    monkeypatch.setattr(botocore.credentials.EnvProvider, "load", load_and_look)
    fs = make_fs(options={"s3": {"endpoint_url": bucket.server.endpoint}})
    assert fs.read_bytes(path) == b"abc"
    assert held == [False]


IMPORTS = """
import ssl, sys, threading, tffs
from tffs._interpreter import forks

class Watcher:
    def find_spec(self, name, *_):
        held = threading.get_ident() in forks._holders.copy().values()
        if not held and name not in sys.builtin_module_names:
            print(name)

def shake_hands(*arguments, shake=ssl.SSLSocket.do_handshake):
    if threading.get_ident() not in forks._holders.copy().values():
        print("a handshake")
    shake(*arguments)

ssl.SSLSocket.do_handshake = shake_hands
url, transport = sys.argv[1:]
fs = tffs.FileSystem(options={"s3": {"transport": transport, "part_size": 5 << 20}})
sys.meta_path.insert(0, Watcher())
fs.write_bytes(f"{url}/d/f", bytes(6 << 20))
fs.read_bytes(f"{url}/d/f", 0, 10)
fs.copy(f"{url}/d/f", f"{url}/d/g")
fs.exists(f"{url}/missing")
fs.rmtree(f"{url}/d")
"""


@pytest.mark.parametrize("assumes_role", [False, True])
def test_no_import_or_handshake_runs_while_a_fork_may_happen(
    bucket, transport, assumes_role, tmp_path
):
    with HostileProxy(bucket.server, tls=True) as proxy:
        env = os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint, "AWS_CA_BUNDLE": proxy.ca_file}
        if assumes_role:  # As a Kubernetes pod does.
            (tmp_path / "token").write_text("a token")
            del env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"]
            env["AWS_WEB_IDENTITY_TOKEN_FILE"] = str(tmp_path / "token")
            env["AWS_ROLE_ARN"] = "arn:aws:iam::123456789012:role/training"
        command = [sys.executable, "-c", IMPORTS, bucket.url, transport]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
