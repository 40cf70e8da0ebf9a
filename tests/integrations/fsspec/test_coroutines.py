import asyncio
import threading

import fsspec
import pytest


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


def test_plain_wrappers_take_an_asynchronous_instance(top):
    fs = fsspec.filesystem("tffs", asynchronous=True)
    fs.pipe(f"{top}/f", b"data")
    assert fsspec.filesystem("dir", path=top, fs=fs).cat("f") == b"data"
    references = fsspec.filesystem("reference", fo={"r": [f"tffs://{top}/f", 1, 2]}, fs=fs)
    assert references.cat("r") == references.cat_file("r") == b"at"
