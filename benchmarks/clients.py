"""Every contender's client, built on equal terms.

Each gets an explicit endpoint and region and may hold CONNECTIONS connections. Each has read one
unrelated object when it is returned, so that no lazy import or set-up falls inside the timer.
Imports are local: a contender's process holds only its own library.
"""

import os
from pathlib import Path
from typing import Any

from benchmarks.venue import Venue

CONNECTIONS = 64
WARM_UP = "warm-up.safetensors"

# On the wide link, peers are tuned by hand to these. tffs keeps its defaults.
_WIDE_CONNECTIONS = 256
_WIDE_GBPS = 100.0

# tffs's clients in this process, whose caches the worker empties and whose timeouts it counts.
tffs_filesystems: list[Any] = []


def tuned(venue: Venue, usual: int) -> int:
    """How many requests a peer makes at once."""
    return _WIDE_CONNECTIONS if venue.link_name == "wide" else usual


def tffs_filesystem(venue: Venue, **settings: Any) -> Any:
    import tffs

    options = {"endpoint_url": venue.endpoint, "fast_tls": venue.fast_tls}
    if venue.ca_file:
        options["verify"] = venue.ca_file
    filesystem = tffs.FileSystem(options={"s3": options}, **settings)
    filesystem.read_bytes(venue.url(WARM_UP))
    tffs_filesystems.append(filesystem)
    return filesystem


def boto3_client(venue: Venue) -> Any:
    import boto3
    from botocore.config import Config

    client = boto3.Session().client(
        "s3",
        endpoint_url=venue.endpoint,
        region_name=venue.region,
        verify=venue.ca_file,
        config=Config(**_botocore_settings()),
    )
    client.get_object(Bucket=venue.bucket, Key=venue.key(WARM_UP))["Body"].read()
    return client


def s3fs_filesystem(venue: Venue, **settings: Any) -> Any:
    import s3fs

    filesystem = s3fs.S3FileSystem(
        endpoint_url=venue.endpoint,
        client_kwargs={"region_name": venue.region, "verify": venue.ca_file},
        config_kwargs=_botocore_settings(),
        **settings,
    )
    filesystem.cat_file(venue.path(WARM_UP))
    return filesystem


def smart_open_opener(venue: Venue, **transport: Any) -> Any:
    """Returns `open(name, mode)`."""
    import smart_open

    transport["client"] = boto3_client(venue)

    def open_object(name: str, mode: str) -> Any:
        return smart_open.open(venue.url(name), mode, transport_params=transport)

    with open_object(WARM_UP, "rb") as file:
        file.read()
    return open_object


def obstore_store(venue: Venue, *, warm_up: bool = True) -> Any:
    from obstore.store import S3Store

    options: dict[str, Any] = {"allow_http": True, "timeout": "300s"}
    if venue.ca_file:
        options["root_certificate"] = Path(venue.ca_file).read_bytes()
    store = S3Store(
        venue.bucket,
        endpoint=venue.endpoint,
        region=venue.region,
        unsigned_payload=True,
        client_options=options,
    )
    if warm_up:
        store.get(venue.key(WARM_UP)).bytes()
    return store


def s3torchconnector_client(venue: Venue, **settings: Any) -> Any:
    """The client under its datasets and checkpoints, which would each build a cold one."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client

    if venue.link_name == "wide":
        settings["throughput_target_gbps"] = _WIDE_GBPS
    config = S3ClientConfig(force_path_style=True, **settings)
    client = S3Client(venue.region, endpoint=venue.endpoint, s3client_config=config)
    client.get_object(venue.bucket, venue.key(WARM_UP)).read()
    return client


def pyarrow_filesystem(venue: Venue) -> Any:
    import pyarrow
    import pyarrow.fs

    pyarrow.set_io_thread_count(CONNECTIONS)
    filesystem = pyarrow.fs.S3FileSystem(
        endpoint_override=venue.endpoint, region=venue.region, tls_ca_file_path=venue.ca_file
    )
    with filesystem.open_input_file(venue.path(WARM_UP)) as file:
        file.read()
    return filesystem


def runai_streamer(venue: Venue) -> Any:
    os.environ["AWS_ENDPOINT_URL"] = venue.endpoint  # It has no argument for this.
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    from runai_model_streamer import SafetensorsStreamer

    streamer = SafetensorsStreamer().__enter__()
    streamer.stream_file(venue.url(WARM_UP))
    list(streamer.get_tensors())
    return streamer


def _botocore_settings() -> dict[str, Any]:
    # Optional checksums and body hashes are off: they cost CPU that other clients do not spend.
    return {
        "max_pool_connections": CONNECTIONS,
        "signature_version": "s3v4",
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        "s3": {"addressing_style": "path", "payload_signing_enabled": False},
    }
