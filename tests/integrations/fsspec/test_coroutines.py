import asyncio
import signal
import threading

import fsspec
import pytest

from tests.support.programs import program
from tests.support.waiting import until
from tffs.plugin import transient


@pytest.mark.parametrize("asynchronous", [True, False])
def test_async_and_plain_calls_work_on_one_instance(top, asynchronous):
    fs = fsspec.filesystem("tffs", asynchronous=asynchronous)
    assert fs.async_impl is bool(fs.asynchronous) is asynchronous

    async def use():
        await fs._pipe_file(f"{top}/d/f", b"data")
        assert fs.cat_file(f"{top}/d/f") == b"data"
        assert await fs._cat_file(f"{top}/d/f", start=-2) == b"ta"
        assert await fs._cat_ranges([f"{top}/d/f"] * 2, [0, 1], [1, 3]) == [b"d", b"at"]
        assert await fs._find(top) == await fs._ls(f"{top}/d", detail=False) == [f"{top}/d/f"]
        assert (await fs._info(f"{top}/d/f"))["size"] == 4
        assert [step async for step in fs._walk(top)] == list(fs.walk(top))
        await fs._rm(f"{top}/d", recursive=True)
        assert not await fs._exists(f"{top}/d/f")
        with pytest.raises(FileNotFoundError):
            await fs._cat_file(f"{top}/d/f")

    asyncio.run(use())


def test_more_calls_run_at_once_than_asyncio_has_threads(spy, top):
    count = 40
    for number in range(count):
        spy.put(str(number), b"data")
    barrier = threading.Barrier(count, timeout=30)
    spy.before = lambda operation, path: barrier.wait()
    fs = fsspec.filesystem("tffs", asynchronous=True)

    async def read_all():
        return await asyncio.gather(*(fs._cat_file(f"{top}/{n}") for n in range(count)))

    assert asyncio.run(read_all()) == [b"data"] * count


def test_many_loops_share_a_few_threads(spy, top):
    spy.put("f", b"data")
    fs = fsspec.filesystem("tffs", asynchronous=True, max_connections=2, stat_ttl=0, hedge=False)
    threads = set()
    spy.before = lambda operation, path: threads.add(threading.current_thread())
    for _ in range(20):
        asyncio.run(fs._info(f"{top}/f"))
    assert 1 <= len(threads) <= 2


def test_ctrl_c_does_not_wait_for_a_store_that_hangs():
    source = """
        import asyncio, fsspec, threading, tffs_memory
        tffs_memory.MemoryPlugin.stat = lambda *_: print("waiting") or threading.Event().wait()
        asyncio.run(fsspec.filesystem("tffs", asynchronous=True)._info("memory/f"))
    """
    with program(source, "") as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


def test_a_cancelled_write_is_not_tried_again(objects):
    fs = fsspec.filesystem("tffs", asynchronous=True, max_connections=1)
    cancelled = threading.Event()

    def fail_once(operation, path):
        objects.before = lambda operation, path: None
        cancelled.wait(30)
        raise transient(ConnectionError("No answer"))

    async def cancel():
        write = asyncio.create_task(fs._pipe_file(f"{objects.url}/f", b"stale"))
        await asyncio.to_thread(until, lambda: objects.log)
        write.cancel()
        await asyncio.wait([write])
        cancelled.set()
        return await fs._exists(f"{objects.url}/f")  # The one thread has ended the write by then.

    objects.before = fail_once
    assert not asyncio.run(cancel())


def test_plain_wrappers_take_an_asynchronous_instance(top):
    fs = fsspec.filesystem("tffs", asynchronous=True)
    fs.pipe(f"{top}/f", b"data")
    assert fsspec.filesystem("dir", path=top, fs=fs).cat("f") == b"data"
    references = fsspec.filesystem("reference", fo={"r": [f"tffs://{top}/f", 1, 2]}, fs=fs)
    assert references.cat("r") == references.cat_file("r") == b"at"
