"""The disk tier's hit ratio over repeated epochs of twice the data that fits."""

import os

import tffs
from benchmarks import stores

MIB = 2**20
TIER_BYTES = 100 * MIB
DATA_BYTES = 2 * TIER_BYTES
FILE_SIZES = (32 << 10, 110_000, 10 * MIB)
EPOCHS = 5


def hit_ratios(file_size: int) -> list[float]:
    with stores.local_venue() as venue:
        paths = [venue.scratch / str(number) for number in range(DATA_BYTES // file_size)]
        for path in paths:
            path.write_bytes(os.urandom(file_size))
        ratios = []
        for _ in range(EPOCHS):
            with tffs.FileSystem(
                disk_cache_dir=venue.scratch / "tier",
                disk_cache_size=TIER_BYTES,
                options={"file": {"cache": True}},
            ) as filesystem:
                total = sum(len(filesystem.read_bytes(path)) for path in paths)
                ratios.append(1 - filesystem.metrics()["bytes_fetched"] / total)
        return ratios


def main() -> None:
    print("bytes a file: each epoch's hit ratio, as a share of (cache size / data size)")
    for size in FILE_SIZES:
        shares = (f"{ratio * DATA_BYTES / TIER_BYTES:.2f}" for ratio in hit_ratios(size))
        print(f"{size:>12,}:", *shares, flush=True)


if __name__ == "__main__":
    main()
