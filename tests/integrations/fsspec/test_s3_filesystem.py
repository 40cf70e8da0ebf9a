import pickle
import subprocess
import sys

import fsspec
import pytest

import tffs


def test_registering_serves_s3_urls_with_s3fs_absent(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    tffs.register_fsspec("s3")
    tffs.register_fsspec("s3")
    given = {"key": "testing", "secret": "testing", "endpoint_url": bucket.server.endpoint}
    with fsspec.open(f"{bucket.url}/d/f", "wt", **given) as file:
        file.write("text")
    assert bucket.keys() == ["d/f"]

    fs = pickle.loads(pickle.dumps(fsspec.filesystem("s3", **given)))
    assert fs.ls(f"{bucket.url}/d") == fs.glob(f"s3a://{bucket.name}/*/f") == [f"{bucket.name}/d/f"]
    head = bucket.client.head_object(Bucket=bucket.name, Key="d/f")
    info = fs.info(f"{bucket.name}/d/f")
    assert (info["ETag"], info["LastModified"]) == (head["ETag"], head["LastModified"])
    for _ in range(2):
        fs.rm(f"{bucket.url}/d/f")
    assert bucket.keys() == []


@pytest.mark.parametrize("protocol", ["s3", "tffs"])
def test_rm_in_a_misspelt_bucket_is_an_error(bucket, protocol):
    tffs.register_fsspec("s3")
    fs, kept = fsspec.filesystem(protocol, options=bucket.options()), bucket.put("f")
    wrong = f"{bucket.url}-typo"
    for remove, path in [
        (fs.rm, f"{wrong}/f"),
        (fs.rm, f"{wrong}/*"),
        (fs.rm, [kept, f"{wrong}/f"]),
        (fs.rm_file, f"{wrong}/f"),
    ]:
        with pytest.raises(FileNotFoundError, match=r"bucket does not exist.*-typo"):
            remove(path)
    assert bucket.keys() == ["f"]


def test_only_s3_can_be_taken_over():
    with pytest.raises(ValueError, match="not 'gs'"):
        tffs.register_fsspec("gs")


@pytest.fixture(params=["tffs", "s3"])
def digits(request, bucket, monkeypatch):
    """A filesystem whose keys are only in its options, and the name of a file in it."""
    tffs.register_fsspec("s3")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    given = {"key": "testing", "secret": "testing", "endpoint_url": bucket.server.endpoint}
    fs = fsspec.filesystem(request.param, **given)
    return fs, fs._strip_protocol(bucket.put("digits", b"0123456789"))


def test_a_filesystem_and_its_files_pickle_to_another_process(digits):
    fs, name = digits
    script = (
        "import pickle, sys; fs, name, unopened, file = pickle.load(sys.stdin.buffer);"
        "print(fs.glob(name + '*'), fs.cat(name), unopened.open().read(), file.size, file.read())"
    )
    with fs.open(name) as file:
        file.read(4)
        sent = pickle.dumps((fs, name, fsspec.core.OpenFile(fs, name), file))
    output = subprocess.check_output([sys.executable, "-c", script], input=sent).decode()
    assert output.split() == [repr([name]), "b'0123456789'", "b'0123456789'", "10", "b'456789'"]


def test_a_pickled_file_never_reads_another_version(digits):
    fs, name = digits
    with fs.open(name) as file:
        pickled = pickle.dumps(file)
    fs.pipe(name, b"9876543210")
    with pytest.raises(tffs.FileChangedError), pickle.loads(pickled) as file:
        file.read()
