"""Datasets whose files or order tffs 0.2.0 found by other rules."""

from tffs.datasets import FileDataset, IndexedDataset, LineDataset, Loader, Mixture, TokenDataset


def readers_of(folder):
    """Writes the files. Returns a function for each name, which makes a loader or a stream."""
    for name in [*(f"part-{number}" for number in range(12)), "_SUCCESS", "_temporary/part-1"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(f"{name} a\n{name} b\n".encode())
    every, numbered = f"{folder}/**", f"{folder}/part-{{0..11}}"

    def tokens(paths):
        return TokenDataset(paths, length=9, dtype="uint8")

    def loader(dataset, shuffle=True):
        return Loader(dataset, batch_size=4, shuffle=shuffle, transform=_plain)

    def mixture(paths):
        return Mixture([IndexedDataset(paths), FileDataset(paths)], weights=[1, 3])

    return {
        "hidden": lambda: loader(IndexedDataset(every)),
        "numbered": lambda: loader(IndexedDataset(numbered), shuffle=False),
        "listed": lambda: loader(tokens([f"{folder}/part-{{9..11}}", f"{folder}/*"])),
        "whole files": lambda: loader(FileDataset(every, shuffle=True)),
        "mixture": lambda: loader(mixture(every)),
        "unshuffled mixture": lambda: loader(mixture(f"{folder}/part-*"), shuffle=False),
        "hidden stream": lambda: LineDataset(every, shuffle=True, shuffle_buffer=3),
        "numbered stream": lambda: LineDataset(numbered),
    }


def _plain(sample):
    if isinstance(sample, str):
        return sample
    return bytes(sample[1] if isinstance(sample, tuple) else sample).decode()
