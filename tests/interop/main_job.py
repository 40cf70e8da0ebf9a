"""GPT-2's real weights, from MinIO, equal to what the safetensors package reads.

`python -m tests.interop.main_job PYTHON` runs the job with the tffs that PYTHON has installed.
"""

import os
import subprocess
import sys
import tempfile

from huggingface_hub import hf_hub_download

from benchmarks.minio import Minio
from tests.support.buckets import Server

JOB = """
import sys, numpy, safetensors.numpy, tffs

weights = tffs.load_tensors("s3://models/gpt2/model.safetensors")

expected = safetensors.numpy.load_file(sys.argv[1])
assert weights.keys() == expected.keys()
for name, tensor in expected.items():
    assert weights[name].dtype == tensor.dtype and numpy.array_equal(weights[name], tensor), name
print(len(weights), "tensors are equal, loaded by", tffs.__file__)
"""


def main(python):
    weights = hf_hub_download("openai-community/gpt2", "model.safetensors")
    with Minio(tls=True) as minio, tempfile.TemporaryDirectory() as elsewhere:
        client = Server(minio.endpoint, minio.access_key, minio.secret_key, minio.ca_file).client
        client.create_bucket(Bucket="models")
        client.upload_file(weights, "models", "gpt2/model.safetensors")
        environment = {"PATH": os.environ["PATH"], **minio.environment}
        subprocess.run([python, "-c", JOB, weights], env=environment, cwd=elsewhere, check=True)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
