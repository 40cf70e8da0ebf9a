"""Opens a venue on MinIO or on a user's bucket, and sets this process's AWS variables for it."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import fixtures
from benchmarks.link import SHAPES, TLS_LINKS, proxy_link
from benchmarks.minio import Minio, memory_directory
from benchmarks.venue import Venue


@contextlib.contextmanager
def local_venue() -> Iterator[Venue]:
    """A scratch directory and no store."""
    with tempfile.TemporaryDirectory(prefix="tffs-bench-", dir=memory_directory()) as scratch:
        yield Venue(Path(scratch))


@contextlib.contextmanager
def minio_venue(link_name: str) -> Iterator[Venue]:
    """MinIO, reached directly over TLS, or else through the proxy."""
    import boto3

    tls = link_name in TLS_LINKS
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(local_venue()).scratch
        minio = stack.enter_context(Minio(tls=tls))
        link = None if tls else stack.enter_context(proxy_link(minio.port, SHAPES[link_name]))
        _replace_aws_variables(minio.environment)
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = (
            f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}".rstrip(",")
        )
        venue = Venue(
            scratch,
            "bench",
            "",
            minio.region,
            minio.endpoint,
            minio.ca_file,
            link,
            minio.trash,
            link_name,
        )
        boto3.Session().client("s3", endpoint_url=minio.endpoint).create_bucket(Bucket=venue.bucket)
        fixtures.put_warm_up_object(venue)
        yield venue


@contextlib.contextmanager
def bucket_venue(url: str, endpoint: str | None) -> Iterator[Venue]:
    """A fresh prefix under `url`, reached with the user's own AWS settings."""
    import boto3

    bucket, _, parent = url.removeprefix("s3://").partition("/")
    prefix = f"{parent.rstrip('/')}/tffs-bench-{uuid.uuid4().hex}/".lstrip("/")
    session = boto3.Session()
    client = session.client("s3", endpoint_url=endpoint)
    region = client.head_bucket(Bucket=bucket).get("BucketRegion") or client.meta.region_name
    client = session.client("s3", endpoint_url=endpoint, region_name=region)
    ca_file = os.environ.get("AWS_CA_BUNDLE")

    # Not every peer understands profiles or SSO, so all get the same resolved keys.
    credentials = session.get_credentials().get_frozen_credentials()
    variables = {
        "AWS_ACCESS_KEY_ID": credentials.access_key,
        "AWS_SECRET_ACCESS_KEY": credentials.secret_key,
        "AWS_SESSION_TOKEN": credentials.token,
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
        "AWS_CA_BUNDLE": ca_file,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    _replace_aws_variables({name: value for name, value in variables.items() if value})

    with local_venue() as local:
        venue = Venue(local.scratch, bucket, prefix, region, client.meta.endpoint_url, ca_file)
        try:
            fixtures.put_warm_up_object(venue)
            yield venue
        finally:
            _remove_prefix(client, bucket, prefix)


def _replace_aws_variables(variables: dict[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(variables)


def _remove_prefix(client: Any, bucket: str, prefix: str) -> None:
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        if objects := [{"Key": entry["Key"]} for entry in page.get("Contents", ())]:
            reply = client.delete_objects(Bucket=bucket, Delete={"Objects": objects})
            if errors := reply.get("Errors"):
                raise OSError(f"could not empty s3://{bucket}/{prefix}: {errors[0]}")
    # A contender that failed mid-upload leaves parts, which are billed until aborted.
    uploads = client.get_paginator("list_multipart_uploads")
    for page in uploads.paginate(Bucket=bucket, Prefix=prefix):
        for upload in page.get("Uploads", ()):
            client.abort_multipart_upload(
                Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )
