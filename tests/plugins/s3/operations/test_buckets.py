import pytest


@pytest.mark.parametrize("more", [{}, {"requester_pays": True}])
def test_the_top_of_the_store_lists_its_buckets(bucket, make_fs, more):
    expected = sorted(each["Name"] for each in bucket.client.list_buckets()["Buckets"])
    assert make_fs(options=bucket.options(**more)).listdir("s3://") == expected
    assert bucket.name in expected


def test_a_url_that_lost_its_bucket_reaches_no_file(bucket, make_fs):
    fs = make_fs(options=bucket.options())
    bucket.put("f")
    for call in (
        fs.rmtree,
        lambda top: fs.rename(top, "memory://all"),
        lambda top: list(fs.walk(top)),
        lambda top: fs.glob(f"{top}**"),
        lambda top: fs.glob(f"{top}*/f"),
    ):
        with pytest.raises(ValueError, match="bucket"):
            call("s3://")
    assert bucket.keys() == ["f"]
