"""A signed URL, or one with a password, is in no text that tffs makes."""

import contextlib
import logging
import pickle
import traceback

import fsspec
import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.web import WebServer
from tffs import datasets, gfile
from tffs.cli import main
from tffs.core import default
from tffs.errors import hide_secrets, quotable

WEIGHTS = safetensors.numpy.save({"w": numpy.ones(3)})


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(params=["query", "password"])
def put(request, web):
    def put(name, data=None):
        query = "?a=1&sig=HUSHHUSH" * (request.param == "query")
        if data is not None:
            web.put(name + query, data)
        return f"{web.url}/{name}{query}".replace("://", "://" if query else "://me:HUSHHUSH@")

    return put


@pytest.fixture
def fs(make_fs, tmp_path):
    filesystem = make_fs(trace_file=tmp_path / "trace", disk_cache_dir=tmp_path / "cache")
    default._current[None] = filesystem
    return filesystem


def all_text_of(error):
    text = "".join(traceback.format_exception(error))
    while error is not None:
        text += f"{error} {error!r} {error.args} {getattr(error, 'filename', '')}"
        error = error.__cause__ or error.__context__
    return text


def failing_calls(url):
    return [
        lambda: tffs.load_tensors(url)["absent"],
        lambda: tffs.open_tensors(url)["absent"],
        lambda: tffs.load_checkpoint(url, keys=["absent"]),
        lambda: tffs.load_checkpoint(url, into={"w": numpy.ones(4)}),
        lambda: tffs.save_tensors(url, {}),
        lambda: tffs.read_bytes(url, -1),
        lambda: tffs.read_many(url),
        lambda: tffs.write_bytes(url, b"", if_version=1),
        lambda: tffs.listdir(url),
        lambda: tffs.open(url, "q"),
        lambda: tffs.open(url, "rb").seek(0, 9),
        lambda: tffs.open(url.replace("://", ":/")),
        lambda: tffs.open(url.replace("http", "nothing")),
        lambda: tffs.stat(url.encode()),
        lambda: tffs.copy(url, "/"),
        lambda: gfile.GFile(url, "rb").seek(-5),
        lambda: gfile.listdir(url),
        lambda: datasets.TokenDataset(url, 8),
        lambda: datasets.IndexedDataset(url, columns=["a"]),
        lambda: list(datasets.TFRecordDataset(url)),
        lambda: fsspec.filesystem("tffs").pipe_file(f"tffs://{url}", b""),
    ]


@pytest.mark.parametrize("fault", ["none", "missing", "damaged", 403, 500, "garbled", "loop"])
def test_no_error_or_log_line_shows_a_secret(web, put, fs, caplog, fault):
    def misbehave(request):
        if fault == "garbled":
            request.close_connection = True
            return request.wfile.write(b"HTTP/1.1 200 OK\r\nnot a header\r\n\r\n")
        if fault == "loop":
            return request.answer(302, headers={"Location": request.path})
        return isinstance(fault, int) and request.answer(fault)

    caplog.set_level(logging.DEBUG, "tffs")
    web.before = misbehave
    url = put("f.safetensors", {"none": WEIGHTS, "damaged": b"\x09" * 99}.get(fault))
    calls = failing_calls(url)
    for call in calls if isinstance(fault, str) and fault != "loop" else calls[:1]:
        with pytest.raises((OSError, ValueError, KeyError, TypeError)) as caught:
            call()
        assert "HUSH" not in all_text_of(caught.value)
    assert "/f.safetensors" in caplog.text and "HUSH" not in caplog.text


def test_no_error_shows_the_signed_url_that_a_redirect_leads_to(web, fs):
    web.before = lambda request: request.answer(302, headers={"Location": "/f?sig=HUSHHUSH"})
    with pytest.raises(OSError, match="/start") as caught:
        fs.stat(f"{web.url}/start")
    assert "HUSH" not in all_text_of(caught.value)


def test_no_repr_bar_trace_or_cache_file_shows_a_secret(put, fs, tmp_path, capsys):
    weights, lines = put("f.safetensors", WEIGHTS), put("f.txt", b"one\ntwo\n")
    tffs.load_tensors(weights, progress=True)
    with contextlib.ExitStack() as stack:
        files = [tffs.open(lines), tffs.open(lines, "rb"), gfile.GFile(lines)]
        things = [*map(stack.enter_context, [*files, tffs.open_tensors(weights)])]
        things += [datasets.LineDataset(lines), datasets.FileDataset([lines])]
        things += [datasets.Loader(datasets.IndexedDataset(lines), batch_size=1)]
        shown = repr([*things, tffs.cached_path(lines)]) + capsys.readouterr().err
    assert shown.count("/f.txt") >= 7 and "HUSH" not in shown
    assert b"/f.safetensors" in (tmp_path / "trace").read_bytes()
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and b"HUSH" in path.read_bytes()
    ]


def test_no_command_shows_a_secret(put, tmp_path, capsysbinary):
    for url in (put("f.safetensors", WEIGHTS), put("absent")):
        for command in ("stat", "stat --json", "ls", "du --json", "verify", "rm", "stat one"):
            main([*command.split(), url])
        main(["cp", "--dry-run", url, str(tmp_path / "copy")])
    shown = b"".join(capsysbinary.readouterr())
    assert shown.count(b"127.0.0.1") > 10 and b"HUSH" not in shown


@pytest.mark.parametrize(
    ("url", "hidden"),
    [
        ("https://h/a b?x=a b&y=1", "https://h/a b?***"),
        ("HTTPS://TOKEN@h/a", "HTTPS://***@h/a"),
        ("ftp://me:a@b@h/a", "ftp://***@h/a"),
        ("sftp://me:a/b?c@h/a", "sftp://***@h/a"),
        ("tffs://https/me:a@h/a?b", "tffs://https/***@h/a?***"),
        ("az://box/a?sv=1&sig=2", "az://box/a?***"),
        ("s3://bucket/a?b@c", None),
        ("s3://bucket?versionId=1/a", None),
        ("s3://arn:aws:s3:us-east-1:1:accesspoint/a/b@c", None),
        ("abfs://box@account.dfs.core.windows.net/a", None),
        ("hdfs://host:8020/a@b", None),
        ("https://h:8080/a@b", None),
        ("/data/a:b@c?", None),
    ],
)
def test_only_secrets_are_hidden(url, hidden):
    assert hide_secrets(url) == hide_secrets(hide_secrets(url)) == (hidden or url)
    assert (quotable(url), repr(quotable(url))) == (url, repr(hidden or url))
    assert type(pickle.loads(pickle.dumps(quotable(url)))) is str


def test_a_url_that_tffs_gave_out_is_saved_as_any_other_text(put, fs, tmp_path):
    url = put("f", b"")
    [found] = tffs.glob(url)
    with tffs.open(url) as file:
        tffs.save_checkpoint(tmp_path / "state", {"files": [file.name], found: 1})
    assert tffs.load_checkpoint(tmp_path / "state") == {"files": [url], url: 1}
