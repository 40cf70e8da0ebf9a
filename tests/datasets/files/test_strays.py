"""What a wildcard matches beside the data is left out, or refused."""

from functools import partial

import pytest

import tffs
from tffs.datasets import FileDataset, IndexedDataset, LineDataset, TokenDataset

SHARDED = [LineDataset, IndexedDataset, partial(TokenDataset, length=1, dtype="uint8")]


@pytest.fixture
def folder_of(spy):
    def make(names):
        for name in names.split():
            spy.put(name, name.encode())
        return spy.url

    return make


@pytest.mark.parametrize("kind", [LineDataset, IndexedDataset])
@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*", "a.txt"),
        ("**", "_k=1/c.txt a.txt d/b.txt"),
        ("**/*.txt", "_k=1/c.txt a.txt d/b.txt"),
        ("_temporary/*/*", "_temporary/0/a.txt"),
        ("*/_*", "d/_b.txt"),
        ("_SUCCESS", "_SUCCESS"),
    ],
)
def test_hidden_names_are_read_only_if_they_are_asked_for(folder_of, kind, pattern, names):
    url = folder_of("a.txt .a.txt.crc _SUCCESS _temporary/0/a.txt d/b.txt d/_b.txt _k=1/c.txt")
    assert list(kind(f"{url}/{pattern}")) == names.split()


def test_a_pattern_that_matches_only_hidden_names_says_so(folder_of):
    with pytest.raises(FileNotFoundError, match="start with _"):
        LineDataset(f"{folder_of('_SUCCESS')}/*")


def test_whole_files_may_start_with_an_underscore_and_be_of_several_kinds(folder_of):
    url = folder_of("_DSC1.JPG a.jpg a.txt b.png _SUCCESS _temporary/a.jpg")
    found = [data for _, data in FileDataset(f"{url}/**")]
    assert found == b"_DSC1.JPG a.jpg a.txt b.png".split()
    with pytest.raises(ValueError, match=r"different kinds.*README"):
        FileDataset(f"{folder_of('README.md')}/*")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("id1/_x9/1.wav id1/ab/1.wav", "**"),
        ("_unknown_/1.wav yes/1.wav", "*/*.wav"),
        ("_DSC1.JPG _DSC2.JPG", "*.JPG"),
        ("_a.png b.jpg", "*.{jpg,png}"),
    ],
)
def test_whole_files_are_not_lost_to_an_underscore(folder_of, names, pattern):
    url = folder_of(f"{names} _temporary/1.wav __MACOSX/1.wav _classes.csv")
    assert [data.decode() for _, data in FileDataset(f"{url}/{pattern}")] == names.split()


@pytest.mark.parametrize("kind", SHARDED)
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("README part-0", "different kinds"),
        ("README.txt a.txt", "different kinds"),
        ("prepare.py train.bin", "different kinds"),
        ("a.jsonl.gz dataset_info.json", "different kinds"),
        ("a-00000-of-00002.txt a-00002-of-00003.txt", "different runs"),
        ("a.txt-00000-of-00002 a.txt-00000-of-00003", "different runs"),
        (f"a-0-of-1-{'a' * 16}.txt a-0-of-1-{'b' * 16}.txt", "different runs"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(folder_of, kind, names, cause):
    first, second = names.split()
    with pytest.raises(ValueError, match=f"{first}.*{second}") as raised:
        kind(f"{folder_of(names)}/*")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (f"cache-{'a' * 16}.arrow data-00000-of-00001.arrow", "*.arrow"),
        (f"cache-{'a' * 16}_00000_of_00002.arrow squad-train.arrow", "*"),
        ("dataset_dict.json train/data-00000-of-00001.arrow", "*"),
    ],
)
def test_what_hugging_face_keeps_beside_its_rows_is_refused(folder_of, names, pattern):
    with pytest.raises(ValueError, match=f"{names.split()[0]}.*save_to_disk"):
        IndexedDataset(f"{folder_of(names)}/{pattern}")


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("a.txt b.jsonl", "*.{txt,jsonl}"),
        ("README a.txt", "{README,a.txt}"),
        ("a.jsonl b.JSONL.gz c.ndjson", "*"),
        ("text.00 text.aa text.de", "*"),
        ("d/train-0-of-2 test-0-of-1 train-0-of-3 train-1-of-3", "**"),
    ],
)
def test_files_that_belong_together_are_read(folder_of, names, pattern):
    assert list(LineDataset(f"{folder_of(names)}/{pattern}")) == names.split()


@pytest.mark.parametrize("pattern", ["**", "data/*/*.parquet", "data/k=1/*"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("data/_delta_log/0.json", "Delta"),
        ("data/.hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_is_read_only_from_a_list_of_its_files(folder_of, pattern, log, kind):
    url = folder_of(f"data/k=1/a.parquet {log}")
    with pytest.raises(tffs.UnsupportedError, match=f"{kind} table"):
        IndexedDataset(f"{url}/{pattern}")
    assert list(LineDataset([f"{url}/data/k=1/a.parquet"])) == ["data/k=1/a.parquet"]
