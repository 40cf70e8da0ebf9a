"""One who may use only `team/*` of a bucket on MinIO."""

import json

import boto3
import numpy
import pytest

import tffs
from tests.support.wire import raises_naming


def statements(bucket, **more):
    arn = f"arn:aws:s3:::{bucket.name}"
    actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    in_team = {"StringLike": {"s3:prefix": ["team/*"]}}
    rules = [
        {"Action": actions, "Resource": [f"{arn}/team/*"]},
        {"Action": ["s3:ListBucket"], "Resource": [arn], "Condition": in_team},
    ]
    rules = [{"Effect": "Allow", **rule, **more} for rule in rules]
    return json.dumps({"Version": "2012-10-17", "Statement": rules})


@pytest.fixture(params=["role", "bucket policy"])
def fs(request, bucket, make_fs):
    """Under the first, MinIO answers 404 for a missing key in `team/`. Under the second, 403."""
    if request.param == "bucket policy":
        policy = statements(bucket, Principal="*")
        bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
        return make_fs(options=bucket.options(anonymous=True))
    sts = boto3.Session().client("sts", **bucket.server.options)
    role = {"RoleArn": "arn:minio:iam:::role/team", "RoleSessionName": "team"}
    keys = sts.assume_role(**role, Policy=statements(bucket))["Credentials"]
    return make_fs(
        options=bucket.options(
            aws_access_key_id=keys["AccessKeyId"],
            aws_secret_access_key=keys["SecretAccessKey"],
            aws_session_token=keys["SessionToken"],
        )
    )


def test_everything_works_inside_the_prefix(fs, bucket):
    team = f"{bucket.url}/team"
    fs.makedirs(f"{team}/new/deep")
    fs.makedirs(team, exist_ok=True)
    fs.mkdir(f"{team}/other")
    assert fs.isdir(team) and not fs.isfile(team) and not fs.exists(f"{team}/ne")
    with raises_naming(FileExistsError, team):
        fs.mkdir(team)
    with raises_naming(IsADirectoryError, team):
        fs.read_bytes(team)
    with raises_naming(FileNotFoundError, f"{team}/f"):
        fs.read_bytes(f"{team}/f")
    for mode in "ax":
        with fs.open(f"{team}/new/{mode}", mode) as file:
            file.write(mode)
    fs.rename(f"{team}/new", f"{team}/moved")
    assert fs.listdir(team) == ["moved", "other"]
    assert fs.glob(f"{team}/**/[ax]") == [f"{team}/moved/a", f"{team}/moved/x"]
    manager = tffs.CheckpointManager(f"{team}/run", keep=1, fs=fs)
    for step in (1, 2):
        manager.save(step, {"w": numpy.ones(2)})
    assert manager.restore()[0] == 2
    fs.rmtree(team)
    assert bucket.keys() == []


def test_the_prefix_itself_can_be_made_and_copied(fs, bucket, tmp_path):
    team = f"{bucket.url}/team"
    assert not fs.isdir(team)
    fs.mkdir(team)
    fs.rmdir(team)
    fs.write_bytes(tmp_path / "up/f", b"abc")
    fs.copy(tmp_path / "up", team)
    fs.rename(team, tmp_path / "down")
    assert ((tmp_path / "down/f").read_bytes(), bucket.keys()) == (b"abc", [])


def test_what_lies_outside_is_denied_and_never_missing(fs, bucket):
    for path in (bucket.put("secret", b"abc"), f"{bucket.url}/absent"):
        for action in (fs.exists, fs.read_bytes):
            with raises_naming(PermissionError, path):
                action(path)
    with pytest.raises(PermissionError):
        fs.makedirs(f"{bucket.url}/others/new", exist_ok=True)
