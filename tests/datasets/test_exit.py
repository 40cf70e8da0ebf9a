from tests.support.programs import output_of

# A library that keeps modules alive makes Python clear them before it closes the iterators.
LEAVES_ITERATORS_OPEN = """
import builtins, os
from tffs.datasets import IndexedDataset, LineDataset, Loader
try:
    from compression import zstd
except ImportError:
    from backports import zstd

tffs.write_bytes(path, zstd.compress(b'{"a": 1}\\n' * 5000))
indexed, looked_into = IndexedDataset(path), IndexedDataset(path)
iterators = [iter(each) for each in (LineDataset(path), indexed, Loader(indexed, batch_size=1))]
print(len([looked_into[0], *map(next, iterators)]))
builtins.kept = os.kept = iterators, looked_into, list(sys.modules.values())
"""


def test_iterators_that_are_open_at_exit_print_no_traceback(tmp_path):
    assert output_of(LEAVES_ITERATORS_OPEN, tmp_path / "a.jsonl.zst") == "4\n"
