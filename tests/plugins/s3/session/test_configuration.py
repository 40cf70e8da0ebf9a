"""Options, AWS's variables and files, and stores that lack features."""

import base64
import functools
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest

import tffs
from tests.support import faults
from tests.support.filesystems import noise
from tests.support.hostile import HostileProxy
from tests.support.wire import PATIENT, raises_naming
from tffs_s3.options import S3Options
from tffs_s3.session import credentials, sdk_clients

TWO_PARTS = noise((5 << 20) + 1)
OBJECT = faults.answer(200, b"abc", {"etag": '"1"', "content-length": "3"})
AWS_NAMES = ["*.s3.amazonaws.com", "s3.amazonaws.com", "*.s3.us-east-1.amazonaws.com"]
AWS_NAMES += ["s3.us-east-1.amazonaws.com", "*.s3.eu-west-1.amazonaws.com", "*.store.test"]
AWS_NAMES += ["*.s3-accesspoint.eu-west-1.amazonaws.com"]


@pytest.fixture
def any_host(bucket, monkeypatch):
    """A proxy on loopback that every host name leads to, and whose certificate is trusted."""
    with HostileProxy(bucket.server, tls=True, names=AWS_NAMES) as proxy:
        loopback = socket.getaddrinfo("127.0.0.1", proxy.port, type=socket.SOCK_STREAM)
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", lambda *_, **__: list(loopback))
            patch.delenv("AWS_ENDPOINT_URL")
            patch.setenv("AWS_CA_BUNDLE", proxy.ca_file)
            yield proxy


def region_of(request):
    return request.headers["authorization"].split("/")[2]


@pytest.mark.parametrize(
    ("options", "path", "host", "target"),
    [
        ({}, "s3://data/a b", "data.s3.", "/a%20b"),
        ({}, "s3a://dotted.name/f", "s3.", "/dotted.name/f"),
        ({"addressing_style": "path"}, "s3://data/f", "s3.", "/data/f"),
        ({"region_name": "eu-west-1"}, "s3://data/f", "data.s3.eu-west-1.", "/f"),
        (
            {"endpoint_url": "https://store.test", "addressing_style": "virtual"},
            "s3://data/d//../f",
            "data.store.test",
            "/d//../f",
        ),
        ({}, "s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/ap/f", "ap-123456789012.", "/f"),
    ],
    ids=["virtual", "dotted", "path", "region", "custom", "access point"],
)
def test_addressing(any_host, make_fs, transport, options, path, host, target):
    any_host.script(OBJECT)
    assert make_fs(options={"s3": {**options, "transport": transport}}).read_bytes(path) == b"abc"
    [request] = any_host.requests
    assert request.headers["host"].startswith(host)
    assert request.target == target
    is_lean = transport == "auto" and "arn:" not in path
    assert (request.headers["user-agent"] == "tffs") == is_lean


@pytest.mark.parametrize("told_by", ["header", "document", "HeadBucket"])
def test_a_bucket_in_another_region_is_found_once(any_host, make_fs, transport, told_by):
    def elsewhere(exchange):
        named = told_by == "header" or exchange.request.target == "/"
        if told_by == "document":
            text = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>"
            return faults.answer(400, text + b"</Error>")(exchange)
        faults.answer(301, b"", {"x-amz-bucket-region": "eu-west-1"} if named else {})(exchange)

    any_host.script(elsewhere, on=lambda request: region_of(request) != "eu-west-1", times=None)
    any_host.script(OBJECT, times=None)
    fs = make_fs(options={"s3": {"transport": transport}})
    assert fs.stat("s3://data/f").size == 3
    any_host.requests.clear()
    assert fs.read_bytes("s3://data/g") == b"abc"
    assert [request.headers["host"] for request in any_host.requests] == [
        "data.s3.eu-west-1.amazonaws.com"
    ]


def test_aws_itself_is_trusted_with_a_condition(any_host, make_fs, transport):
    any_host.script(faults.answer(200, b"", {"etag": '"2"'}), times=None)
    fs = make_fs(options={"s3": {"transport": transport}})
    assert fs.write_bytes("s3://data/f", b"abc", if_version="1").version == "2"
    assert [request.headers["if-match"] for request in any_host.requests] == ['"1"']


def test_a_profile_gives_keys_region_endpoint_and_trust(
    bucket, make_fs, transport, monkeypatch, tmp_path
):
    path = bucket.put("f", b"abc")
    with HostileProxy(bucket.server, tls=True) as proxy:
        (tmp_path / "config").write_text(
            f"[profile lab]\nregion = eu-west-1\nendpoint_url = {proxy.endpoint}\n"
            f"ca_bundle = {proxy.ca_file}\naws_access_key_id = lab\naws_secret_access_key = s\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.delenv("AWS_DEFAULT_REGION")
        for region in ("eu-west-1", "ap-south-1"):
            fs = make_fs(options={"s3": {"profile_name": "lab", "transport": transport}})
            assert fs.read_bytes(path) == b"abc"
            assert "Credential=lab/" in proxy.requests[-1].headers["authorization"]
            assert region_of(proxy.requests[-1]) == region
            monkeypatch.setenv("AWS_REGION", "ap-south-1")


def test_anonymous_requests_are_not_signed(plain_proxy, connect):
    plain_proxy.script(OBJECT)
    assert connect(plain_proxy, anonymous=True).read_bytes("s3://public/f") == b"abc"
    assert "authorization" not in plain_proxy.requests[0].headers


def test_an_http_proxy_is_used(plain_proxy, make_fs, monkeypatch):
    plain_proxy.script(OBJECT)
    monkeypatch.setenv("http_proxy", plain_proxy.endpoint)
    monkeypatch.setenv("no_proxy", "")
    assert make_fs().read_bytes("s3://data/f") == b"abc"
    assert plain_proxy.requests[0].target == "http://127.0.0.1:1/data/f"


def test_a_session_factory_is_called_once_and_its_hooks_run(bucket, make_fs):
    made, hooked = [], []

    def factory():
        made.append(boto3.Session())
        made[-1].events.register(
            "before-send.s3", lambda request, **_: hooked.append(request.method)
        )
        return made[-1]

    fs = make_fs(options={"s3": {"session": factory, "endpoint_url": bucket.server.endpoint}})
    fs.write_bytes(f"{bucket.url}/f", b"abc")
    assert fs.read_bytes(f"{bucket.url}/f") == b"abc"
    assert (len(made), hooked) == (1, ["PUT", "GET"])


def test_many_threads_share_one_refresh(plain_proxy, connect, monkeypatch, tmp_path):
    answer = {"Version": 1, "AccessKeyId": "key%s", "SecretAccessKey": "secret"}
    (tmp_path / "keys.py").write_text(
        "import sys\nlog = open(sys.argv[1], 'a')\nlog.write('x')\n"
        f"print({json.dumps(answer)!r} % log.tell())"
    )
    command = f"{sys.executable} -S {tmp_path}/keys.py {tmp_path}/runs"
    (tmp_path / "config").write_text(f"[profile job]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    is_old = lambda request: "Credential=key1/" in request.headers["authorization"]  # noqa: E731
    plain_proxy.script(faults.refuse(400, "ExpiredToken"), on=is_old, times=None)
    plain_proxy.script(OBJECT, times=None)
    fs = connect(
        plain_proxy, profile_name="job", aws_access_key_id=None, aws_secret_access_key=None
    )
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(fs.read_bytes, [f"s3://data/{n}" for n in range(16)])) == {b"abc"}
    assert (tmp_path / "runs").read_text() == "xx"


def test_instance_credentials_get_several_tries_unless_the_user_says(monkeypatch):
    def tries():
        core = sdk_clients.new_botocore_session(S3Options())
        return core.get_config_variable("metadata_service_num_attempts")

    assert tries() == 3
    monkeypatch.setenv("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "1")
    assert tries() == 1


def test_an_instance_role_that_served_before_is_waited_for(plain_proxy, make_fs, monkeypatch):
    role = boto3.Session().get_credentials()
    role.method = "iam-role"
    answers = [role, None, None, role]

    def session():
        made = boto3.Session()
        made.get_credentials = functools.partial(answers.pop, 0)
        return made

    monkeypatch.setattr(credentials, "_had_instance_role", False)
    plain_proxy.script(OBJECT, times=None)
    for _ in range(2):
        fs = make_fs(options={"s3": {"session": session, "endpoint_url": plain_proxy.endpoint}})
        assert fs.read_bytes("s3://data/f") == b"abc"
    assert fs.metrics()["retries"] == 2


def test_payer_encryption_and_storage_class_go_where_s3_needs_them(bucket, plain_proxy, connect):
    key = bytes(range(32))
    extra = {"SSECustomerKey": key, "StorageClass": "STANDARD_IA"}
    fs, folder = connect(plain_proxy, requester_pays=True, extra_args=extra), f"{bucket.url}/d"
    fs.write_bytes(f"{folder}/large", TWO_PARTS)
    fs.write_bytes(f"{folder}/f", b"abc")
    fs.copy(f"{folder}/f", f"{folder}/g")
    assert fs.read_bytes(f"{folder}/g") == b"abc"
    fs.rmtree(folder)
    creating = {"PutObject", "CreateMultipartUpload", "CopyObject"}
    keyed = creating | {"GetObject", "HeadObject", "UploadPart", "CompleteMultipartUpload"}
    assert {request.operation for request in plain_proxy.requests} > keyed
    encoded = base64.b64encode(key).decode()
    for request in plain_proxy.requests:
        sent, operation = request.headers.get, request.operation
        assert sent("x-amz-request-payer") == "requester"
        assert (sent("x-amz-storage-class") == "STANDARD_IA") == (operation in creating)
        assert (sent("x-amz-server-side-encryption-customer-key") == encoded) == (
            operation in keyed
        )
        source_key = sent("x-amz-copy-source-server-side-encryption-customer-key")
        assert (source_key == encoded) == (operation == "CopyObject")


def test_kms_encryption_reaches_the_object(bucket, plain_proxy, connect):
    extra = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "my-key"}
    connect(plain_proxy, extra_args=extra).write_bytes(f"{bucket.url}/f", b"abc")
    assert bucket.client.head_object(Bucket=bucket.name, Key="f").items() >= extra.items()


def test_known_keys_need_no_list_permission(bucket, plain_proxy, connect):
    denied = faults.refuse(403, "AccessDenied")

    def hide_absence(exchange):
        real = exchange.forward()
        denied(exchange) if real.status == 404 else exchange.send(real)

    plain_proxy.script(denied, on="ListObjectsV2", times=None)
    plain_proxy.script(hide_absence, times=None)
    fs, path = connect(plain_proxy), f"{bucket.url}/d/f"
    for mode in "xwa":
        with fs.open(path, mode) as file:
            file.write(mode)
    assert (fs.read_bytes(path), fs.stat(path).size) == (b"wa", 2)
    for action in (fs.read_bytes, fs.exists):
        with raises_naming(PermissionError, f"{path}-missing"):
            action(f"{path}-missing")


def test_a_store_that_refuses_conditions_still_works(bucket, plain_proxy, connect):
    def is_conditional(request):
        return any(name.endswith(("if-match", "if-none-match")) for name in request.headers)

    plain_proxy.script(faults.refuse(501, "NotImplemented"), on=is_conditional, times=None)
    fs, path = connect(plain_proxy), f"{bucket.url}/f"
    stat = fs.write_bytes(path, noise(2 << 20), overwrite=False)
    with raises_naming(FileExistsError, path):
        fs.write_bytes(path, b"", overwrite=False)
    fs.copy(path, f"{path}2")
    assert bucket.get("f2") == noise(2 << 20)
    with fs.open(path, "rb") as file:
        assert file.read(10) == noise(2 << 20)[:10]
        fs.write_bytes(path, noise(2 << 20, 1), if_version=stat.version)
        with raises_naming(tffs.FileChangedError, path):
            file.read()
    with raises_naming(tffs.FileChangedError, path):
        fs.write_bytes(path, b"", if_version=stat.version)


def test_a_refusal_for_another_reason_leaves_conditions_on(bucket, plain_proxy, connect):
    fs, path = connect(plain_proxy), f"{bucket.url}/f"
    plain_proxy.script(faults.refuse(501, "NotImplemented", "No KMS"), on="PutObject", times=2)
    with raises_naming(tffs.UnsupportedError, path, "No KMS"):
        fs.write_bytes(path, b"abc", overwrite=False)
    fs.write_bytes(path, b"abc", overwrite=False)
    assert plain_proxy.requests[-1].headers["if-none-match"] == "*"


def test_a_store_without_batch_delete_checksums_or_chunked_bodies_works(bucket, proxy, connect):
    def is_modern(request):
        text = str(request.headers).lower()
        return (request.method == "POST" and "?delete" in request.target) or "crc32c" in text

    proxy.script(faults.refuse(501, "NotImplemented"), on=is_modern, times=None)
    fs = connect(proxy, PATIENT)
    fs.write_bytes(f"{bucket.url}/d/large", TWO_PARTS)
    fs.write_bytes(f"{bucket.url}/d/small", b"abc")
    fs.rmtree(f"{bucket.url}/d")
    assert (bucket.keys(), proxy.injected) == ([], 2)
    for request in proxy.seen("UploadPart") + proxy.seen("PutObject"):
        assert len(request.headers["x-amz-content-sha256"]) == 64
        assert "aws-chunked" not in str(request.headers)


def test_a_bucket_with_object_lock_gets_the_md5_that_it_demands(bucket, plain_proxy, connect):
    demand = faults.refuse(400, "InvalidRequest", "Content-MD5 is required with Object Lock")

    def lacks_md5(request):
        return request.method == "PUT" and request.body and "content-md5" not in request.headers

    plain_proxy.script(demand, on=lacks_md5, times=None)
    fs = connect(plain_proxy)
    fs.write_bytes(f"{bucket.url}/f", b"abc", overwrite=False)
    assert bucket.get("f") == b"abc"
    assert plain_proxy.requests[-1].headers["if-none-match"] == "*"
    with fs.open(bucket.put("g", TWO_PARTS), "ab") as file:
        file.write(b"abc")
    assert "content-md5" in plain_proxy.seen("UploadPart")[-1].headers


def test_batch_delete_reports_a_refused_key(bucket, plain_proxy, connect):
    for key in ("d/a", "d/b", "d/c"):
        bucket.put(key)
    failure = b"<Error><Key>d/b</Key><Code>AccessDenied</Code><Message>No</Message></Error>"
    result = faults.answer(200, b"<DeleteResult>" + failure + b"</DeleteResult>")
    plain_proxy.script(result, on="DeleteObjects")
    with raises_naming(PermissionError, f"{bucket.url}/d/b", "AccessDenied"):
        connect(plain_proxy).rmtree(f"{bucket.url}/d")
