import re

import pytest

from tests.support import faults
from tests.support.hostile import HostileProxy
from tffs.core import components
from tffs.core.store import RetryPolicy


@pytest.fixture
def proxy(bucket):
    with HostileProxy(bucket.server) as made:
        yield made


@pytest.fixture
def doctor(run, proxy, bucket):
    """Returns the report's text by heading. Advice follows its failure's text."""

    def doctor(*arguments, url=bucket.url, status=0, endpoint=proxy.endpoint):
        text = run("doctor", url, "--endpoint-url", endpoint, *arguments, status=status).output
        return dict(re.findall(r"^(\w[\w ]*): +(.*(?:\n .*)?)", text.decode(), re.MULTILINE))

    return doctor


def test_it_reports_the_setup_and_only_reads(doctor, proxy, bucket):
    bucket.put("small", b"x"), bucket.put("large", bytes(3 << 20))
    report = doctor()
    assert "AWS_ACCESS_KEY_ID" in report["Credentials"] and "testing" not in str(report)
    assert (report["Region"], report["Endpoint"]) == ("us-east-1", proxy.endpoint)
    assert report["Transport"] == "lean" and report["Disk tier"].startswith("off")
    assert re.match(r"[\d.]+ ms", report["Latency"]) and "MB/s (3.0 MiB in" in report["Read"]
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}


def test_a_write_leaves_nothing_behind(doctor, proxy, bucket, run):
    assert "MB/s (32.0 MiB in" in doctor("--write")["Write"]
    assert proxy.seen("UploadPart")
    assert not run("ls", bucket.url, "--endpoint-url", proxy.endpoint).lines


@pytest.mark.parametrize(
    ("operation", "code", "check", "advice"),
    [
        ("ListObjectsV2", "AccessDenied", "Access", "s3:ListBucket"),
        ("ListObjectsV2", "RequestTimeTooSkewed", "Access", "Synchronise"),
        ("ListObjectsV2", "SignatureDoesNotMatch", "Access", "secret key is wrong"),
        ("GetObject", "AccessDenied", "Read", "s3:GetObject"),
        ("UploadPart", "AccessDenied", "Write", "s3:PutObject"),
        ("DeleteObject", "AccessDenied", "Write", "is left behind"),
    ],
)
def test_a_refusal_comes_with_advice(doctor, proxy, bucket, operation, code, check, advice):
    bucket.put("f", b"x")
    proxy.script(faults.refuse(403, code), on=operation, times=None)
    found = doctor(*["--write"] * (check == "Write"), status=1)[check]
    assert found.startswith("FAILED") and advice in found


def test_missing_credentials_come_with_advice(doctor, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    report = doctor(status=1)
    assert report["Credentials"] == "none" and "aws configure" in report["Access"]


def test_a_missing_bucket_comes_with_advice(doctor):
    assert "spelling" in doctor(url="s3://no-such-bucket", status=1)["Access"]


def test_a_wrong_endpoint_is_shown_with_advice(doctor, monkeypatch):
    monkeypatch.setitem(
        components.Components.__init__.__kwdefaults__, "retry", RetryPolicy(tries=1)
    )
    report = doctor("--write", endpoint="http://127.0.0.1:1", status=1)
    assert report["Endpoint"] == "http://127.0.0.1:1" and "Check the endpoint" in report["Access"]
    assert "Write" not in report


def test_over_tls_it_says_what_reads_it(doctor, bucket, monkeypatch):
    with HostileProxy(bucket.server, tls=True) as secure:
        assert "AWS_CA_BUNDLE" in doctor(endpoint=secure.endpoint, status=1)["Access"]
        monkeypatch.setenv("AWS_CA_BUNDLE", secure.ca_file)
        assert "without the GIL" in doctor(endpoint=secure.endpoint)["TLS"]


def test_a_disk_tier_is_described_and_not_made(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("TFFS_DISK_CACHE_DIR", str(tmp_path / "tier"))
    assert "0 B of " in doctor()["Disk tier"]
    monkeypatch.setenv("TFFS_DISK_CACHE_SIZE", "20GiB")
    assert "0 B of 20.0 GiB used" in doctor()["Disk tier"]
    assert not (tmp_path / "tier").exists()
    (tmp_path / "tier").write_bytes(b"a file")
    assert "FAILED" in doctor(status=1)["Disk tier"]


def test_a_local_directory_can_be_checked(doctor, tmp_path):
    assert doctor("--write", url=tmp_path)["Listing"] == "0 names"
    assert not list(tmp_path.iterdir())
