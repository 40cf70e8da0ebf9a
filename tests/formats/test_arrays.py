import subprocess
import sys

import ml_dtypes
import numpy

import tffs

PROGRAM = """
import sys, tffs, tffs.datasets
for path in sys.argv[1:]:
    print(tffs.load_tensors(path)["x"].dtype, "ml_dtypes" in sys.modules)
"""


def test_ml_dtypes_is_imported_only_for_a_dtype_that_numpy_lacks(tmp_path):
    paths = [tmp_path / "half.safetensors", tmp_path / "brain.safetensors"]
    for path, dtype in zip(paths, [numpy.float16, ml_dtypes.bfloat16], strict=True):
        tffs.save_tensors(path, {"x": numpy.ones(3, dtype)})
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, *paths], text=True)
    assert output.splitlines() == ["float16 False", "bfloat16 True"]
