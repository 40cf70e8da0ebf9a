"""The same random calls on two local trees, through tf.io.gfile and through tffs.gfile.

A call that would meet a known difference is not made. These are all of them, as tffs behaves, and
each has a test of its own under tests/gfile:

- An exception in `with` discards what was not flushed.
- A `GFile` of a missing file fails at once. Use after `close()` is a FailedPreconditionError.
- A write, copy or rename into a missing directory creates it. A write in mode `r+` adds to the end.
- `read(n)` of text reads on to the end of a character. `read(None)` and `readline(n)` work.
- `readline` turns only `\\r\\n` into `\\n`, only in text mode, and raises I/O errors.
- A write-only file is not `seekable()`.
- `copy(p, p, overwrite=True)` leaves the file alone. A `copy` of a directory leaves nothing.
- `mkdir` where a file is raises AlreadyExistsError.
- `isdir`, `listdir` and `walk` raise for an unknown scheme or a failing store.
- `walk` of a missing directory calls `onerror`, and ends. Listings are sorted.
- `stat` has the store's precision, and a directory's size is 0.
- `//`, `.`, `..` and a final `/` in a path are left to the system, and are literal in a key.
- A call with two faults may report the other one.
- Someone else's change shows within `stat_ttl`, and an open reader raises AbortedError.
"""

import inspect
import os
import pickle
import random

import pytest
import tensorflow as tf
from tensorflow.python.lib.io import file_io

from tffs import gfile

NAMES = ["a", "b", "ab", ".h", "c d", "\u00e9", "x[1]"]
PATTERNS = ["*", "**", "a*", "?", "[ab]", "[!a]*", "[^a]", "[a-c]?", r"x\[1\]", "[[:alpha:]]b", "a"]
PIECES = ["", "one\n", "two", "\n\n", "a longer line\n", "dos\r\n"]
COMPANIONS = [
    "atomic_write_string_to_file",
    "file_crc32",
    "filecmp",
    "has_atomic_move",
    "read_file_to_string",
    "write_string_to_file",
]


def theirs(name):
    return getattr(file_io if name in COMPANIONS else tf.io.gfile, name)


def ours(name):
    return getattr(gfile, name)


def outcome(call):
    try:
        return call()
    except tf.errors.OpError as error:
        return type(error).__name__, error.error_code


def tree(top):
    return {
        str(path.relative_to(top)): None if path.is_dir() else path.read_bytes()
        for path in top.rglob("*")
    }


def in_order(name, result):
    """TensorFlow promises no order, and a directory's size and time are the system's."""
    if name == "walk":
        return sorted((top, sorted(folders), sorted(files)) for top, folders, files in result)
    if name == "stat":
        return result.is_directory, result.is_directory or result.length
    return sorted(result) if name in ("glob", "listdir") else result


def function_call(chance, top):
    def path():
        there = sorted(tree(top))
        start = [chance.choice(there)] if there and chance.random() < 0.7 else []
        more = chance.choice([0, 0, 1, 2]) if start else chance.choice([1, 1, 2])
        return "/".join(start + chance.choices(NAMES, k=more))

    def pattern():
        return "/".join(chance.choices(PATTERNS, k=chance.randint(1, 3))) + chance.choice(["", "/"])

    one, other = path(), path()
    flag, piece = chance.random() < 0.5, chance.choice(PIECES)
    plain = ["exists", "isdir", "stat", "listdir", "mkdir", "makedirs", "remove", "rmtree"]
    name, arguments = chance.choice(
        [(name, {"path": one}) for name in [*plain, "makedirs", "mkdir"]]
        + [(name, {"src": one, "dst": other, "overwrite": flag}) for name in ["copy", "rename"] * 2]
        + [("write_string_to_file", {"filename": one, "file_content": piece})] * 3
        + [
            ("walk", {"top": one, "topdown": flag}),
            ("glob", {"pattern": pattern()}),
            ("glob", {"pattern": [pattern(), pattern()]}),
            ("read_file_to_string", {"filename": one, "binary_mode": flag}),
            ("file_crc32", {"filename": one, "block_size": 3}),
            ("filecmp", {"filename_a": one, "filename_b": other}),
        ]
    )
    source, target = top / one, top / other
    through_a_file = any(above.is_file() for above in target.parents)
    two_faults = through_a_file and (not source.exists() or source in target.parents)
    differs = {
        "mkdir": source.is_file(),
        "write_string_to_file": parent_is_missing(source),
        "copy": parent_is_missing(target) or source.is_dir() or (one == other and flag),
        "rename": parent_is_missing(target) or two_faults,
        "filecmp": not (source.is_file() and target.is_file()),
    }
    return None if differs.get(name) else (name, arguments)


def parent_is_missing(path):
    return not path.parent.exists() and not any(above.is_file() for above in path.parents)


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Makes one call through each library, in that library's own working directory."""

    def run(call, label):
        results = []
        for library in (theirs, ours):
            (tmp_path / library.__name__).mkdir(exist_ok=True)
            monkeypatch.chdir(tmp_path / library.__name__)
            results.append(outcome(lambda: call(library)))  # noqa: B023 (called at once)
        assert results[1] == results[0], label
        assert tree(tmp_path / "ours") == tree(tmp_path / "theirs"), label

    return run


@pytest.mark.parametrize("seed", range(25))
def test_random_function_calls_agree(both, tmp_path, seed):
    chance = random.Random(seed)
    for _ in range(200):
        if chosen := function_call(chance, tmp_path / "theirs"):
            name, arguments = chosen
            both(lambda library: in_order(name, library(name)(**arguments)), chosen)  # noqa: B023


def file_calls(chance, mode):
    def reading():
        return chance.choice(
            [
                ("read", {"n": chance.randint(0, 9)}),
                ("read", {}),
                ("readline", {}),
                ("readlines", {}),
                ("seek", {"offset": chance.randint(-6, 12), "whence": chance.randint(0, 2)}),
                ("tell", {}),
                ("size", {}),
            ]
        )

    # TensorFlow's lines lose every \r, which only a \r\n in text mode also does here.
    pieces = [piece for piece in PIECES if "\r" not in piece]
    calls = []
    for _ in range(chance.randint(1, 8)):
        piece = chance.choice(pieces)
        writing = ("write", {"file_content": chance.choice([piece, piece.encode()])})
        if mode[0] == "r":
            calls.append(reading() if "+" in mode or chance.random() < 0.9 else writing)
        else:
            calls += [writing, ("tell", {})]
            calls += chance.choice([[], [("flush", {}), ("size", {})], [("flush", {})]])
    if mode[0] != "r":
        calls += [("flush", {}), *(reading() for _ in range(3))]
    return calls


@pytest.mark.parametrize("seed", range(25))
def test_random_file_sessions_agree(both, tmp_path, seed):
    chance = random.Random(seed)
    both(lambda library: library("write_string_to_file")("f", "first\nsecond\n"), "start")
    for _ in range(40):
        mode = chance.choice(["r", "r", "r", "w", "a", "r+", "w+", "a+"]) + chance.choice(["", "b"])
        calls = file_calls(chance, mode)
        if "+" in mode and mode[0] != "r":  # There, TensorFlow's `tell` opens its reader early.
            calls = [call for call in calls[:-3] if call[0] != "tell"] + calls[-3:]

        def session(library, mode=mode, calls=calls):
            with library("GFile")(name="f", mode=mode) as file:
                results = [
                    outcome(lambda: getattr(file, name)(**arguments))  # noqa: B023
                    for name, arguments in calls
                ]
            return results, file.name, file.mode, file.closed

        both(session, (mode, calls))


def test_text_lines_agree(both):
    text = "dos\r\nunix\n\u65e5\u672c\u2028\x0c\n\nlast"
    both(lambda library: library("write_string_to_file")("f", text), "write")
    both(lambda library: list(library("GFile")("f")), "lines")
    both(lambda library: library("GFile")("f").read(), "read")


@pytest.mark.parametrize(
    "call",
    [
        lambda library: library("join")("s3://b/d", "x", "y"),
        lambda library: library("join")("d/", "/x", ""),
        lambda library: library("exists")(b"."),
        lambda library: library("exists")(""),
        lambda library: library("makedirs")(""),
        lambda library: library("mkdir")(""),
        lambda library: library("glob")([]),
        lambda library: library("glob")(""),
        lambda library: library("has_atomic_move")(os.getcwd()),
        lambda library: library("GFile")("f", "rt"),
        lambda library: library("GFile")("f", "x"),
        lambda library: library("exists")("nowhere://f"),
        lambda library: "" in library("get_registered_schemes")(),
        lambda library: [
            library("atomic_write_string_to_file")("f", text, overwrite=False) for text in "12"
        ],
    ],
)
def test_edges_agree(both, call):
    both(call, inspect.getsource(call))


def test_every_name_is_here_with_its_arguments():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    for name in [name for name in dir(tf.io.gfile) if name[0] != "_"] + COMPANIONS:
        assert arguments(ours(name)) == arguments(theirs(name)), name
    assert {name for name in dir(tf.io.gfile.GFile) if name[0] != "_"} <= set(dir(gfile.GFile))
    for name in gfile.__all__:
        if name.endswith("Error") and name != "OpError":
            assert ours(name).error_code == getattr(tf.errors, name)(None, None, "").error_code


def test_handlers_for_tensorflows_errors_keep_working(tmp_path):
    with pytest.raises(tf.errors.NotFoundError) as caught:
        gfile.stat(tmp_path / "absent")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, gfile.NotFoundError)
        assert isinstance(error, FileNotFoundError)
        assert isinstance(error, tf.errors.NotFoundError)
        assert error.filename == str(tmp_path / "absent")
        assert error.filename in error.message
        assert (error.op, error.node_def, error.experimental_payloads) == (None, None, {})
