import json
import ssl
from urllib.parse import quote

import pytest
import safetensors.numpy
import trustme

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_same
from tests.support.web import WebServer

# Quoting it afresh would change it, and its end looks like a file's name.
QUERY = "?X-Amz-Credential=key%2F2025%2Fs3&X-Amz-Signature=a%2Bb%7E%3D&name=x/y.index"


@pytest.fixture
def web():
    """An https server that refuses what is not signed. The default FileSystem trusts it."""
    authority = trustme.CA()
    served, trusting = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(served)
    authority.configure_trust(trusting)
    tffs.configure(options={"https": {"ssl": trusting}})
    with WebServer(tls=served) as server:
        server.before = lambda request: not request.path.endswith(QUERY) and request.answer(403)
        yield server


def put_folder(web, name):
    for path in (FIXTURES / name).iterdir():
        web.put(f"{name}/{path.name}{QUERY}", path.read_bytes())


@pytest.mark.parametrize(
    "name",
    [
        "torch/state.pt",
        "torch/legacy.pt",
        "numpy/deflated.npz",
        "numpy/fortran.npy",
        "sharded-safetensors/model-00001-of-00002.safetensors",
        "sharded-safetensors/model.safetensors",
        "sharded-bin/pytorch_model.bin.index.json",
        "tf/plain",
        "tf/plain.data-00000-of-00001",
        "tf-run/checkpoint",
    ],
)
def test_each_format_loads_from_a_signed_url(web, name):
    put_folder(web, name.partition("/")[0])
    keys = (
        ["rows", "strings"] if name.startswith("tf/") else None
    )  # One of its tensors is not whole.
    expected = tffs.load_tensors(FIXTURES / name, keys=keys)
    assert_same(tffs.load_tensors(f"{web.url}/{name}{QUERY}", keys=keys), expected)


def test_state_and_slices_load_and_the_bar_shows_no_signature(web, tmp_path, capsys):
    tffs.save_checkpoint(tmp_path / "last", {"w": MATRIX, "step": 3})
    url = web.put(f"last.ckpt{QUERY}", (tmp_path / "last").read_bytes())
    assert_same(tffs.load_checkpoint(url, progress=True), {"w": MATRIX, "step": 3})
    assert capsys.readouterr().err.lstrip().startswith("last.ckpt:")
    with tffs.open_tensors(url) as tensors:
        assert_same(tensors.slice("w")[2:4], MATRIX[2:4])


@pytest.mark.parametrize("shard", ["my model.safetensors", "a?b#c%41é.safetensors"])
def test_a_shards_name_cannot_disturb_the_query(web, shard):
    web.put(quote(shard) + QUERY, safetensors.numpy.save({"w": MATRIX}))
    url = web.put(f"index.json{QUERY}", json.dumps({"weight_map": {"w": shard}}).encode())
    assert_same(tffs.load_tensors(url), {"w": MATRIX})


def test_a_signature_for_one_file_gives_errors_that_name_the_right_one(web):
    put_folder(web, "tf")
    signed = [f"/gone.safetensors{QUERY}", f"/tf/plain.index{QUERY}"]
    web.before = lambda request: request.path not in signed and request.answer(403)
    with pytest.raises(FileNotFoundError) as missing:
        tffs.load_tensors(web.url + signed[0])
    assert missing.value.filename == f"{web.url}/gone.safetensors?***"
    with pytest.raises(PermissionError, match=r"plain\.data-00000-of-00001\?"):
        tffs.load_tensors(web.url + signed[1])
