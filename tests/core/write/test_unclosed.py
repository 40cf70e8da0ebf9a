"""A file that the program does not close itself lands if it is whole, and never replaces if not."""

import contextlib
import gc
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import tffs
from tests.support.programs import output_of, program
from tests.support.waiting import until
from tffs.core.write import unclosed
from tffs.gfile import GFile

LANDING = {
    "gfile": GFile,
    "fsspec": lambda path, mode: fsspec.filesystem("tffs").open(f"file{path}", mode),
    "fsspec.open": lambda path, mode: fsspec.open(f"tffs://file{path}", mode).open(),
}


@pytest.fixture(params=LANDING)
def open_file(request):
    return LANDING[request.param]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "f").write_text("old")
    return tmp_path / "f"


def test_a_dropped_file_is_there_for_the_next_statement(open_file, path):
    def save(text):
        file = open_file(path, "w")
        file.write(text)
        return text

    json.dump([1], open_file(path, "w"))
    assert path.read_text() == "[1]"
    pickle.dump(2, open_file(path, "wb"))
    assert pickle.loads(path.read_bytes()) == 2
    assert save("") == path.read_text()
    with pytest.raises(TypeError):
        list(map(save, ["whole", None]))
    assert path.read_text() == "whole"


def test_a_file_that_an_exception_drops_is_discarded(open_file, path):
    def save():
        file = open_file(path, "w")
        file.write("half")
        raise KeyError

    with contextlib.suppress(TypeError):
        json.dump([1, object()], open_file(path, "w"))
    with contextlib.suppress(TypeError):
        pickle.dump([bytes(1 << 20), (n for n in "")], open_file(path, "wb"))
    with contextlib.suppress(ZeroDivisionError):
        open_file(path, "wb").write(1 / 0)
    try:  # noqa: SIM105 (each form frees the exception in its own way)
        save()
    except KeyError:
        pass
    try:
        save()
    except KeyError as error:
        assert not error.args
    assert path.read_text() == "old"


def test_a_failed_try_that_its_error_keeps_does_not_replace_the_next(open_file, path):
    errors = []
    for text in (b"", b"whole"):
        try:
            (lambda file, text: (file.write(text + b"!"), text[0]))(open_file(path, "wb"), text)
        except IndexError as error:
            errors.append(error)
    errors.clear()
    assert path.read_text() == "whole!"


def test_an_fsspec_file_with_no_lines_replaces_the_old_one(path):
    with pytest.raises(ValueError, match="newline"):
        fsspec.filesystem("tffs").open(f"file{path}", "w", newline="x")
    assert path.read_text() == "old"
    LANDING["fsspec"](path, "w").writelines([])
    assert path.read_text() == ""


def test_a_file_that_may_be_unfinished_replaces_no_other(open_file, path, caplog):
    for target in (path, path.with_name("new")):
        with ThreadPoolExecutor() as pool:
            files = [pool.submit(open_file, target, "wb").result()]
        files.pop().write(b"new")
    assert caplog.text.count("may be unfinished") == 1
    assert (path.read_text(), path.with_name("new").read_text()) == ("old", "new")


def test_a_file_in_a_cycle_lands_unless_its_call_failed_or_it_was_opened_again(path):
    def save(data, target):
        cycle = [file := GFile(target, "wb")]
        cycle.append(cycle)
        file.write(data)
        return len(data) / len(data.strip())

    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError) as caught:
            save(b" ", path)
        caught.value.cycle = caught
        del caught
        for data in (b"first", b"last"):
            save(data, path.with_name("other"))
        gc.collect(0)
    finally:
        gc.enable()
    until(lambda: not unclosed._collected)
    assert (path.read_text(), path.with_name("other").read_text()) == ("old", "last")
    assert (gc.get_debug(), gc.garbage) == (0, [])


def test_a_close_on_the_way_out_of_an_exception_discards(path):
    url = f"tffs://file{path}"
    for kind in (KeyError, KeyboardInterrupt):
        with pytest.raises(kind), contextlib.ExitStack() as stack:
            stack.enter_context(fsspec.open(url, "w")).write("half")
            raise kind
    file = fsspec.open(url, "wb").open()
    with pytest.raises(KeyError):
        try:
            file.write(b"half")
            raise KeyError
        finally:
            file.close()
    assert path.read_text() == "old"


def test_an_explicit_close_of_our_own_file_always_publishes(path):
    file = tffs.open(path, "w")
    with pytest.raises(KeyError):
        try:
            file.write("so far")
            raise KeyError
        finally:
            file.close()
    assert path.read_text() == "so far"


def test_what_a_handler_writes_or_closes_lands(open_file, tmp_path):
    def dump(name):
        with io.TextIOWrapper(fsspec.open(f"tffs://file{tmp_path}/{name}", "wb").open()) as file:
            file.write("whole")

    early = open_file(tmp_path / "opened early", "w")
    with pytest.raises(KeyError):
        try:
            raise KeyError
        except KeyError:
            early.write("whole")
            early.close()
            for _ in range(1):
                with contextlib.nullcontext():
                    dump("except")
            open_file(tmp_path / "dropped", "w").write("whole")
            raise
        finally:
            dump("finally")
            try:
                raise ValueError
            except ValueError:
                late = open_file(tmp_path / "second try", "w")
            late.write("whole")
            late.close()
    assert [each.read_text() for each in tmp_path.iterdir()] == ["whole"] * 5


# Each runs in a forked child that exits as any program does.
ENDINGS = {
    "returns": ("file = new(); file.write('new')", 0, "new"),
    "dies": ("file = new(); file.write('new'); raise KeyError", 1, "old"),
    "gives up": ("file = new(); file.write('new'); sys.exit(1)", 1, "old"),
    "exits": ("file = new(); file.write('new'); sys.exit(0)", 1, "old"),
    "exits in with": (
        "with fsspec.open('tffs://file' + path, 'w') as file: file.write('new'); sys.exit(0)",
        0,
        "new",
    ),
    "is stopped": (
        "signal.signal(15, lambda *_: sys.exit(0))\n"
        "file = new(); file.write('new'); signal.raise_signal(15)",
        1,
        "old",
    ),
    "dumps": ("try: 1 / 0\nexcept: file = new(); file.write('new'); raise", 1, "new"),
    "wraps": ("file = fsspec.open('tffs://file' + path, 'w').open(); file.write('new')", 0, "new"),
    "is denied": ("file = new(); file.write('new'); os.replace = None", 1, "old"),
    "keeps the error": (
        "try: json.dump([1, os], new())\nexcept TypeError as error: kept = error",
        0,
        "old",
    ),
    "has a child": ("run(lambda: globals().update(file=new()) or file.write('new'))", 0, "new"),
    "drops ours": ("tffs.open(path, 'w').write('new')", 1, "old"),
    "wraps ours": ("file = io.TextIOWrapper(tffs.open(path, 'wb')); file.write('new')", 1, "old"),
    "recovers": ("try: json.dump([1, os], tffs.open(path, 'w'))\nexcept TypeError: pass", 0, "old"),
}


def test_the_end_of_a_program_lands_a_file_or_fails(tmp_path):
    source = f"""
        import fsspec, io, json, multiprocessing, os, signal
        import tffs.gfile, tffs.integrations.fsspec
        new = lambda: tffs.gfile.GFile(path, "w")
        run = lambda work: multiprocessing.get_context("fork").Process(target=work).start()
        tffs.gfile.exists(folder := path)
        for name, (code, *_) in {ENDINGS!r}.items():
            path = f"{{folder}}/{{name}}"
            if not os.fork():
                exec(code)
                break
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    for name in ENDINGS:
        (tmp_path / name).write_text("old")
    with program(source, tmp_path) as process:
        statuses = map(int, process.communicate(timeout=100)[0].split())
    found = {name: (next(statuses), (tmp_path / name).read_text()) for name in ENDINGS}
    assert found == {name: tuple(outcome) for name, (_, *outcome) in ENDINGS.items()}


def test_the_first_use_of_s3_keeps_no_dropped_file_waiting(bucket):
    source = """
        import gc, tffs.gfile
        def save(text):
            file = tffs.gfile.GFile(path + "/f", "a")
            tffs.exists(path + "/missing")
            file.write(text)
        gc.disable()
        for text in "ab":
            save(text)
            print(tffs.read_bytes(path + "/f").decode())
    """
    assert output_of(source, bucket.url, bucket.server.environment) == "a\nab\n"
