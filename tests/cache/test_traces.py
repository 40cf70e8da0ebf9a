from pathlib import Path

import pytest

from tffs.cache.names import FileKey
from tffs.cache.traces import Read, load_trace

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILE = FileKey(("", "s3://bucket/é"), "etag", 100)
FIRST = [Read(FILE, 0, 10, None, 7), Read(FILE, 20, 5, None, 7)]


def test_a_trace_of_format_1_still_reads():
    rest = [Read(FILE, 99, 1, None, 8), Read(FILE, 0, 100, "other", 7)]
    assert load_trace(FIXTURES / "trace-v1.jsonl") == FIRST + rest


def test_a_trace_of_format_2_still_reads():
    rest = [Read(FILE, 0, 100, "model", 7), Read(FILE, 99, 1, "samples", 8)]
    assert load_trace(FIXTURES / "trace-v2.jsonl") == FIRST + rest


def test_the_cut_line_of_a_killed_program_is_left_out(tmp_path):
    (tmp_path / "trace").write_bytes((FIXTURES / "trace-v2.jsonl").read_bytes()[:-9])
    assert len(load_trace(tmp_path / "trace")) == 3


@pytest.mark.parametrize("text", ["<html>\n", '{"format": "tffs-trace", "version": 3}\n', "[]\n"])
def test_another_kind_of_file_is_named(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match="trace, line 1: not a trace"):
        load_trace(tmp_path / "trace")
