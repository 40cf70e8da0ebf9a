import json
import os
import re
import sys
from pathlib import Path

import pytest

import tffs


@pytest.fixture(params=["object store", "disk"])
def top(request, spy, tmp_path):
    top = spy.url if request.param == "object store" else f"{tmp_path}/top"
    for name, data in {"b.txt": b"0123456789", "a.bin": bytes(2048), "d/e/f": b"f"}.items():
        tffs.write_bytes(f"{top}/{name}", data)
    return top


def test_ls_shows_names(run, top):
    assert run("ls", top).lines == run("ls", f"{top}/").lines == ["a.bin", "b.txt", "d/"]
    assert run("ls", "-r", top).lines == ["a.bin", "b.txt", "d/e/f"]
    assert run("ls", f"{top}/b.txt").lines == run("ls", f"{top}/*.txt").lines == [f"{top}/b.txt"]
    assert run("ls", f"{top}/d", f"{top}/a.bin").lines == [f"{top}/d/e/", f"{top}/a.bin"]


def test_ls_long_adds_sizes_and_times(run, top):
    assert re.fullmatch(
        r"2048  \d{4}-\d\d-\d\d \d\d:\d\d:\d\d  a\.bin", run("ls", "-l", top).lines[0]
    )
    assert run("ls", "-lah", top).lines[0].startswith("2.0 KiB  ")


def test_ls_and_stat_give_the_same_json(run, top):
    listed = json.loads(run("ls", "--json", top).output)
    assert [entry["type"] for entry in listed] == ["file", "file", "directory"]
    assert listed[1] == json.loads(run("stat", "--json", f"{top}/b.txt").output)
    assert (listed[1]["size"], listed[1]["version"]) == (10, tffs.stat(f"{top}/b.txt").version)


def test_stat(run, top):
    assert "Size:      2048 (2.0 KiB)" in run("stat", f"{top}/a.bin").lines
    assert run("stat", f"{top}/d").lines[1].split() == ["Type:", "directory"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), b"0123456789"),
        (("--offset", 2, "--length", 3), b"234"),
        (("--offset", -3), b"789"),
        (("--offset", "-1KiB", "--length", 1), b"0"),
        (("--offset", 99), b""),
        (("--length", 0), b""),
    ],
)
def test_cat_prints_a_range(run, top, options, expected):
    assert run("cat", *options, f"{top}/b.txt").output == expected


def test_a_bad_operand_is_one_line_and_the_rest_go_on(run, top):
    outcome = run("cat", f"{top}/missing", f"{top}/d", f"{top}/d/e/f", status=1)
    assert outcome.output == b"f"
    assert outcome.errors.splitlines() == [
        f"tffs: {top}/missing: No such file or directory",
        f"tffs: {top}/d: Is a directory",
    ]
    assert "Nothing matches" in run("ls", f"{top}/*.none", status=1).errors


def test_names_are_escaped_for_a_terminal_and_exact_for_a_pipe(run, spy, monkeypatch):
    name = "é\x1b[2J\n\x9b\u202e"
    path = spy.put(name, b"")
    assert run("ls", spy.url).output == f"{name}\n".encode()
    assert run("stat", f"{path}x", status=1).errors.count("\n") == 1
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("ls", spy.url).lines == [r"é\x1b[2J\n\x9b\u202e"]
    for command in (("ls", "-l"), ("ls", "--json"), ("stat",)):
        assert all(line.isprintable() for line in run(*command, path).lines)


def test_a_name_that_is_not_unicode_passes_through(run, spy):
    spy.put(os.fsdecode(b"\xff"), b"")
    assert run("ls", spy.url).output == b"\xff\n"


def test_s3_options_go_before_or_after_the_command(run, bucket):
    bucket.put("key")
    endpoint = ("--endpoint-url", bucket.server.endpoint)
    assert run(*endpoint, "ls", bucket.url).lines == ["key"]
    assert run("ls", bucket.url, *endpoint, "--region", "us-east-1").lines == ["key"]
    assert "--endpoint-url must be" in run("ls", "--endpoint-url", "x", status=1).errors
    assert "nobody" in run("ls", bucket.url, *endpoint, "--profile", "nobody", status=1).errors


@pytest.mark.parametrize("flag", ["--endpoint-url", "--region", "--profile"])
def test_a_bad_s3_option_is_named_by_its_flag(run, flag):
    assert f"option {flag} must be" in run("ls", flag, "\n", "s3://bucket", status=1).errors


def test_missing_credentials_point_to_the_flag_for_public_buckets(run, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "--no-sign-request" in run("ls", "s3://bucket", status=1).errors


def test_ls_lists_buckets_and_nothing_else_reaches_them_all(run, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.endpoint)
    bucket.put("kept")
    Path("f").touch()
    assert f"{bucket.name}/" in run("ls", "s3://").lines
    listed = json.loads(run("ls", "--json", "s3://").output)
    assert (bucket.url, "directory") in [(item["path"], item["type"]) for item in listed]
    for line in "rm -r s3://", "rm -r s3:// --include=*", "sync . s3:// --delete", "mv s3:// out":
        run(*line.split(), status=1)
    assert bucket.keys() == ["kept"]
