from tests.support.conformance import S3Suite


class TestS3Lean(S3Suite):
    transport = "auto"


class TestS3Boto3(S3Suite):
    transport = "boto3"
