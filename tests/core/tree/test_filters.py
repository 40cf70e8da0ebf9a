import pathlib

import pytest

from tffs.core.tree import Filter

NAMES = ["a.json", ".b.json", "A.JSON", "logs/c.json", "logs/deep/d.txt", "x/logs/e\n.txt"]


@pytest.mark.parametrize(
    ("include", "exclude", "selected"),
    [
        (None, None, NAMES),
        (None, [], NAMES),
        ([], None, []),
        ("*.json", None, ["a.json", ".b.json", "logs/c.json"]),
        ("**/*.json", None, ["a.json", ".b.json", "logs/c.json"]),
        ("c.json", None, []),
        (["./a.json", "/?.JSON"], None, ["a.json", "A.JSON"]),
        ("logs", None, []),
        ("logs/", None, ["logs/c.json", "logs/deep/d.txt"]),
        ("logs/**/c.*", None, ["logs/c.json"]),
        ("*.txt", "logs", ["x/logs/e\n.txt"]),
        (None, "**/logs", ["a.json", ".b.json", "A.JSON"]),
        ("a.json", "*", ["a.json"]),
        ("*.json", ["**/*", "logs"], ["a.json", ".b.json"]),
        (None, "*", []),
        ([], "*", []),
        ("*.json", "?.json", [".b.json", "logs/c.json"]),
        (["a.json", "logs/c.json"], "logs", ["a.json"]),
        (iter(["*.json"]), iter([".*", "logs/"]), ["a.json"]),
    ],
)
def test_include_selects_only_what_matches_and_exclude_wins(include, exclude, selected):
    assert list(filter(Filter(include, exclude), NAMES)) == selected


@pytest.mark.parametrize(
    ("include", "exclude"), [("logs/*.json", "logs/*"), ("logs/a", "logs"), ("**/a*.pt", "*.pt")]
)
def test_an_exclude_that_leaves_nothing_to_include_is_refused(include, exclude):
    with pytest.raises(ValueError, match="leave out the exclude"):
        Filter(include, exclude)


@pytest.mark.parametrize("patterns", [b"*.json", 3, [None], pathlib.Path("a")])
def test_a_pattern_that_is_not_text_is_refused(patterns):
    with pytest.raises(TypeError, match="exclude takes a pattern"):
        Filter(exclude=patterns)
