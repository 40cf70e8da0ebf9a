from tests.support.s3fs_features import S3fsFeatures


class TestOnMinio(S3fsFeatures):
    pass
