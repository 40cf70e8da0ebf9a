"""Programs that make `ssl` trust the system's certificates, as truststore does."""

import pytest
import trustme

from tests.support.hostile import HostileProxy
from tests.support.programs import output_of

PROGRAM = """
    import os, truststore
    {before}
    truststore.inject_into_ssl()
    tffs.write_bytes(f"{{path}}/b", b"")
    tffs.rename(f"{{path}}/b", f"{{path}}/c")
    for transport in ("auto", "boto3"):
        with tffs.FileSystem(options={{"s3": {{"transport": transport}}}}) as fs:
            fs.write_bytes(f"{{path}}/a", transport.encode())
            fs.rename(f"{{path}}/a", f"{{path}}/{{transport}}")
            print(fs.read_bytes(f"{{path}}/{{transport}}").decode())
        options = {{"transport": transport, "verify": os.environ["STRANGER"]}}
        try:
            tffs.FileSystem(options={{"s3": options}}).stat(path)
        except ConnectionError as error:
            print("not trusted" in str(error))
"""


@pytest.mark.parametrize("before", ["", "tffs.listdir(path)"], ids=["first", "after a request"])
def test_both_transports_work_and_check_certificates(bucket, tmp_path, before):
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger.pem")
    with HostileProxy(bucket.server, tls=True) as proxy:
        environment = bucket.server.environment | {
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "AWS_CA_BUNDLE": proxy.ca_file,
            "STRANGER": str(tmp_path / "stranger.pem"),
        }
        output = output_of(PROGRAM.format(before=before), bucket.url, environment)
    assert output.split() == ["auto", "True", "boto3", "True"]
