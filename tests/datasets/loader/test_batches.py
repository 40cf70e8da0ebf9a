"""A Loader's batches, epochs and damaged samples."""

import gzip
import json

import pytest

import tffs
from tests.support.shards import put_lines, tfrecord_of
from tffs.datasets import FileDataset, IndexedDataset, Loader


@pytest.fixture
def numbers(spy):
    def make(count):
        return IndexedDataset(spy.put("numbers", b"".join(b"%d\n" % n for n in range(count))))

    return make


def ranks(dataset, world_size, **options):
    return [Loader(dataset, rank=n, world_size=world_size, **options) for n in range(world_size)]


def test_batches_are_transformed_and_collated_in_order(numbers):
    assert list(Loader(numbers(3), batch_size=2)) == [["0", "1"], ["2"]]
    assert list(Loader(numbers(5), batch_size=2, transform=int, collate_fn=sum)) == [1, 5, 4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [
        (24, False, [[4, 4], [4, 4], [4, 4]]),
        (20, False, [[4, 3], [4, 3], [4, 2]]),
        (13, False, [[3, 2], [3, 1], [3, 1]]),
        (23, True, [[4], [4], [4]]),
    ],
)
def test_ranks_get_equally_many_batches_and_no_sample_twice(numbers, count, drop_last, sizes):
    loaders = ranks(numbers(count), 3, batch_size=4, shuffle=True, drop_last=drop_last)
    batches = list(map(list, loaders))
    assert [list(map(len, own)) for own in batches] == sizes
    assert list(map(len, loaders)) == list(map(len, sizes))
    assert len({each for own in batches for batch in own for each in batch}) == sum(map(sum, sizes))


@pytest.mark.parametrize(("count", "batch_size", "steps"), [(2, 4, 1), (7, 1, 3)])
def test_too_few_samples_are_repeated_to_keep_ranks_in_step(numbers, count, batch_size, steps):
    batches = list(map(list, ranks(numbers(count), 3, batch_size=batch_size)))
    assert [list(map(len, own)) for own in batches] == [[1] * steps] * 3
    assert {int(each) for own in batches for [each] in own} == set(range(count))


@pytest.mark.parametrize(("count", "batch_size"), [(2, 4), (7, 1), (13, 4)])
def test_without_padding_each_sample_comes_exactly_once(numbers, count, batch_size):
    loaders = ranks(numbers(count), 3, batch_size=batch_size, pad=False, transform=int)
    for _ in range(2):
        batches = list(map(list, loaders))
        assert [each for own in batches for batch in own for each in batch] == list(range(count))
        assert list(map(len, loaders)) == list(map(len, batches)) and all(map(all, batches))
        assert loaders[0].state_dict() == loaders[2].state_dict()


def test_drop_last_raises_if_it_leaves_nothing(numbers):
    with pytest.raises(ValueError, match="no batch"):
        list(Loader(numbers(3), batch_size=4, drop_last=True))


def test_each_pass_is_the_next_epoch_unless_one_is_set(numbers):
    dataset = numbers(50)
    loader = Loader(dataset, batch_size=10, shuffle=True)
    epochs = [list(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert epochs[0] != list(Loader(dataset, batch_size=10, shuffle=True, seed=-1))
    for epoch in (2, 2, 0):
        loader.set_epoch(epoch)
        iter(loader)
        assert list(loader) == epochs[epoch]
    assert list(loader) == epochs[1]


def test_whole_files_are_split_by_the_loader_alone(spy):
    put_lines(spy.put, [1, 0, 2, 3])
    dataset = FileDataset(f"{spy.url}/*")
    loaders = ranks(dataset, 2, batch_size=2, shuffle=True)
    assert sorted(each for [batch] in loaders for each in batch) == list(dataset)
    share = FileDataset(f"{spy.url}/*", rank=1, world_size=2)
    assert list(Loader(share, batch_size=2)) == [list(share)]
    with pytest.raises(ValueError, match="not to its FileDataset"):
        list(Loader(share, batch_size=2, rank=1, world_size=2))


RECORDS = tfrecord_of([b"aaaa", b"bbbb", b"cccc", b"dddd"]).replace(b"cccc", b"cxcc")


@pytest.mark.parametrize(
    ("data", "where"),
    [
        (RECORDS, "offset 40)"),
        (gzip.compress(RECORDS), "offset 40 of the decompressed data)"),
        (b"a\nb\nc\xff\nd\n", "offset 5)"),
    ],
    ids=["record", "gzip", "line"],
)
def test_a_damaged_sample_raises_at_its_batch_or_is_skipped(spy, caplog, data, where):
    path = spy.put("file", data)
    dataset = IndexedDataset(path)
    batches = iter(Loader(dataset, batch_size=2))
    assert len(next(batches)) == 2
    with pytest.raises(tffs.CorruptFileError) as raised:
        next(batches)
    assert raised.value.filename == path and raised.value.strerror.endswith(where)

    loaders = ranks(dataset, 2, batch_size=2, skip_damaged=True)
    assert list(map(list, loaders)) == [[[dataset[0], dataset[1]]], [[dataset[3]]]]
    assert [loader.skipped for loader in loaders] == [0, 1]
    assert loaders[0].state_dict() == loaders[1].state_dict()
    assert path in caplog.text and where in caplog.text


def test_a_batch_that_is_all_damaged_keeps_its_rank_in_step(spy):
    dataset = IndexedDataset(spy.put("file", RECORDS))
    assert list(map(len, Loader(dataset, batch_size=1, skip_damaged=True))) == [1, 1, 0, 1]
    loader = Loader(dataset, batch_size=1, skip_damaged=True, collate_fn=max)
    batches = list(loader)
    assert (len(batches), set(batches), loader.skipped) == (4, {b"aaaa", b"bbbb", b"dddd"}, 1)

    exact = Loader(dataset, batch_size=1, skip_damaged=True, collate_fn=max, pad=False)
    assert list(exact) == [b"aaaa", b"bbbb", b"dddd"]

    ruined = IndexedDataset(spy.put("ruined", b"\xff\n"))
    with pytest.raises(tffs.CorruptFileError):
        list(Loader(ruined, batch_size=1, skip_damaged=True, collate_fn=max))


def test_a_transform_can_report_damage_and_its_other_errors_name_the_sample(spy, caplog):
    dataset = IndexedDataset(spy.put("a.jsonl", b"1\n{\n3\n"))

    def parse(line):
        try:
            return json.loads(line)
        except ValueError as error:
            raise tffs.CorruptFileError(error) from None

    assert list(Loader(dataset, batch_size=3, transform=parse, skip_damaged=True)) == [[1, 3]]
    assert "a.jsonl': Expecting" in caplog.text and "(at offset 2)" in caplog.text
    with pytest.raises(json.JSONDecodeError) as raised:
        list(Loader(dataset, batch_size=3, transform=json.loads, skip_damaged=True))
    assert f"(at offset 2): '{spy.url}/a.jsonl'" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 0}, ValueError),
        ({"num_workers": -1}, ValueError),
        ({"prefetch_factor": 0}, ValueError),
        ({"worker_init_fn": 1}, TypeError),
        ({"rank": 1}, ValueError),
        ({"shuffle": 1000}, TypeError),
        ({"transform": "decode"}, TypeError),
    ],
)
def test_bad_arguments_are_refused_by_name(numbers, options, error):
    with pytest.raises(error, match=next(iter(options))):
        Loader(numbers(1), **{"batch_size": 1, **options})
