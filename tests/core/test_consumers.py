"""Libraries that take a file object work on ours."""

import csv
import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np

from tests.support.filesystems import noise

DATA = noise(300_000)
GRID = np.arange(60_000, dtype="f4").reshape(200, 300)


def test_pickle(place):
    with place.fs.open(place / "f", "wb") as file:
        pickle.dump({"grid": GRID.T}, file, protocol=5)
        pickle.dump(DATA, file)
    with place.fs.open(place / "f", "rb") as file:
        assert np.array_equal(pickle.load(file)["grid"], GRID.T)
        assert pickle.load(file) == DATA


def test_csv_and_json(place):
    rows = [["a,b", 'say "é"', "two\r\nlines"]] * 50
    with place.fs.open(place / "csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    with place.fs.open(place / "json", "w") as file:
        json.dump(rows, file, indent=1)
    with place.fs.open(place / "csv", newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == rows
    with place.fs.open(place / "json") as file:
        assert json.load(file) == rows


def test_gzip(place):
    for mode in ("wb", "ab"):
        with place.fs.open(place / "f.gz", mode) as file, gzip.open(file, "wb") as packed:
            packed.write(DATA)
    with place.fs.open(place / "f.gz", "rb") as file, gzip.GzipFile(fileobj=file) as packed:
        assert packed.read() == DATA * 2


def test_zipfile(place):
    with place.fs.open(place / "f", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("stored", DATA)
        archive.writestr("packed", DATA, zipfile.ZIP_DEFLATED)
    with place.fs.open(place / "f", "rb") as file, zipfile.ZipFile(file) as archive:
        assert archive.read("packed") == archive.read("stored") == DATA


def test_tarfile(place):
    member = tarfile.TarInfo("member")
    member.size = len(DATA)
    for writing, reading in (("w", "r"), ("w|gz", "r|*")):
        with place.fs.open(place / "f", "wb") as file, tarfile.open(None, writing, file) as archive:
            archive.addfile(member, io.BytesIO(DATA))
        with place.fs.open(place / "f", "rb") as file, tarfile.open(None, reading, file) as archive:
            assert archive.extractfile(archive.next()).read() == DATA


def test_numpy(place):
    with place.fs.open(place / "npy", "wb") as file:
        np.save(file, GRID)
        np.save(file, GRID.T)
    with place.fs.open(place / "npy", "rb") as file:
        assert np.array_equal(np.load(file), GRID)
        assert np.array_equal(np.load(file), GRID.T)
    for save in (np.savez, np.savez_compressed):
        with place.fs.open(place / "npz", "wb") as file:
            save(file, grid=GRID, row=GRID[3])
        with place.fs.open(place / "npz", "rb") as file, np.load(file) as arrays:
            assert np.array_equal(arrays["row"], GRID[3])
            assert np.array_equal(arrays["grid"], GRID)
