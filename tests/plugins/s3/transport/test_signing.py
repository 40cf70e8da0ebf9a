from unittest import mock

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.utils import percent_encode, percent_encode_sequence
from hypothesis import example, given
from hypothesis import strategies as st

from tffs_s3.transport import lean

TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("/. +%?#~&=*"), min_size=1)
LINE = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1)
ROUTE = lean.Route(None, "store.test:9000", "/bucket/", "eu-west-1")


def assert_signed_as_by_botocore(operation, parameters, token, now, target):
    keys = Credentials("access", "se/cr+et", token)
    body = parameters.get("Body", ())
    with mock.patch.object(lean.time, "time", lambda: now):
        heads = lean._heads(ROUTE, keys, operation, parameters, body)
    head = heads(parameters.get("Key", "")).decode()
    first, *lines = head.removesuffix("\r\n\r\n").split("\r\n")
    sent = dict(line.split(": ", 1) for line in lines)
    method = lean.METHODS[operation]
    assert first == f"{method} {target} HTTP/1.1"

    unsigned = ("authorization", "accept-encoding", "content-length", "x-amz-content-sha256")
    headers = {name: value for name, value in sent.items() if name not in unsigned}
    request = AWSRequest(method, f"http://{ROUTE.host}{target}", headers, b"".join(body))
    request.context["timestamp"] = sent["x-amz-date"]
    signer = S3SigV4Auth(keys, "s3", ROUTE.region)
    signer._modify_request_before_signing(request)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(text, request))
    assert sent["authorization"] == request.headers["Authorization"]


@given(TEXT, st.binary(), LINE, st.none() | LINE, st.integers(0, 4 * 10**9))
@example("a//b/../c/./ é+%25?#", b"", "  two   words ", None, 0)
def test_an_object_request_is_signed_as_by_botocore(key, body, header, token, now):
    target = "/bucket/" + percent_encode(key, safe="/~")
    put = {"Key": key, "Body": [body[:3], body[3:]], "CacheControl": header}
    assert_signed_as_by_botocore("PutObject", put, token, now, target)
    assert_signed_as_by_botocore("GetObject", {"Key": key, "Range": header}, token, now, target)
    start = {"Key": key, "ContentType": header}
    assert_signed_as_by_botocore("CreateMultipartUpload", start, token, now, f"{target}?uploads=")


@given(TEXT, TEXT)
def test_a_listing_is_signed_as_by_botocore(prefix, token):
    query = {"continuation-token": token, "encoding-type": "url", "list-type": 2, "prefix": prefix}
    parameters = {"Prefix": prefix, "ContinuationToken": token}
    target = f"/bucket?{percent_encode_sequence(query)}"
    assert_signed_as_by_botocore("ListObjectsV2", parameters, None, 10**9, target)


def test_a_polled_request_is_signed_anew_for_another_second_key_or_range():
    route = lean.Route(mock.Mock(send_on_idle=lambda head, timeout: head), "h", "/b/", "eu-west-1")
    one, other = (Credentials("access", secret).get_frozen_credentials() for secret in "ab")
    for now, keys, span, key in [
        (1.0, one, "bytes=0-1", "a"),
        (1.5, one, "bytes=0-1", "b c"),
        (2.0, one, "bytes=0-1", "a"),
        (2.0, other, "bytes=0-1", "a"),
        (2.0, other, "bytes=0-2", "a"),
        (2.0, None, "bytes=0-2", "a"),
    ]:
        with mock.patch.object(lean.time, "time", return_value=now):
            fresh = lean._heads(route, keys, "GetObject", {"Range": span}, ())(key)
            assert lean.send_get(route, keys, key, {"Range": span}, 1) == fresh
