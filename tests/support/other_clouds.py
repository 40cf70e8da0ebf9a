"""The checks that Azure's and GCS's tests share."""

import errno
import socket

import aiohttp
import numpy

import tffs
from tests.support import faults
from tests.support.ranks import on_ranks, rows
from tests.support.tensors import assert_same, random_array


def check_checkpoints(fs, url):
    weights = random_array("f4", (300, 301), 0)
    tffs.save_checkpoint(f"{url}/last", {"w": weights, "step": 1}, fs=fs)
    assert_same(tffs.load_checkpoint(f"{url}/last", fs=fs), {"w": weights, "step": 1})

    with tffs.CheckpointManager(f"{url}/one", keep=1, fs=fs) as manager:
        for step in (1, 2):
            manager.save(step, {"w": weights * step}, wait=False)
    assert_same(manager.restore(), (2, {"w": weights * 2}))
    assert manager.steps() == [2]

    def save(group):
        manager = tffs.CheckpointManager(f"{url}/many", keep=1, group=group, fs=fs)
        for step in (1, 2):
            manager.save(step, {"w": rows(weights * step, group)})

    def restore(group):
        into = {"w": rows(weights, group, zeros=True)}
        tffs.CheckpointManager(f"{url}/many", group=group, fs=fs).restore(into=into)
        return into["w"].local

    on_ranks(3, save)
    assert_same(numpy.concatenate(on_ranks(2, restore)), weights * 2)
    manager = tffs.CheckpointManager(f"{url}/many", fs=fs)
    assert manager.steps() == [2]
    assert tffs.verify(manager.path(2), fs=fs).checked == ["w"]
    manager.delete(2)
    assert not fs.exists(f"{url}/many")


def check_network_faults(fs, url, proxy, monkeypatch):
    """A 502, a failed lookup and a missing route are each retried. No real name is looked up."""
    errors = [socket.gaierror(socket.EAI_NONAME, "No name"), OSError(errno.ENETUNREACH, "No route")]
    resolve = aiohttp.TCPConnector._resolve_host

    async def fail_first(connector, *arguments, **options):
        if errors:
            raise errors.pop()
        return await resolve(connector, *arguments, **options)

    monkeypatch.setattr(aiohttp.TCPConnector, "_resolve_host", fail_first)
    proxy.script(faults.answer(502, b"<html>Bad Gateway</html>"))
    fs.write_bytes(url, b"data")
    assert (fs.metrics()["retries_connection"], fs.metrics()["retries_reply"]) == (2, 1)
    assert fs.read_bytes(url) == b"data"
