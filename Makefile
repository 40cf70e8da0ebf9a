# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# Installs into the environment $1. With UV=uv, that takes a fraction of pip's time.
install = $(if $(UV),$(UV) pip install -q --python $1,$1/bin/pip install -q --no-warn-conflicts)
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
# One worker more than CI has cores, since the tests often wait for a server.
PARALLEL = -n 3 --dist worksteal
# The tests' Python, with the packages in a target's own folder first.
OVERLAID = PYTHONPATH=$(CURDIR)/.venv-$@$${PYTHONPATH:+:$$PYTHONPATH} $(VENV)/bin/python
S3_TESTS = tests/plugins/s3/operations/test_copies.py tests/plugins/s3/session/test_mock_aws.py

.PHONY: demo test slow lint floors crt azurite interop old-torch gpu stress bench

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/demo.py $(URL)

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q $(PARALLEL) -m 'not slow' $(ARGS)

slow: $(VENV)/.installed
	$(VENV)/bin/pytest -q $(PARALLEL) -m slow $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Tests that reach each dependency, on the lowest version that pyproject.toml allows.
floors: .venv-floors/.installed
	$(OVERLAID) -m hatchling build -t wheel -d .venv-floors
	$(OVERLAID) -m pytest -q -n 2 $(ARGS) $(S3_TESTS) \
		tests/cache/disk tests/checkpoints/readers/test_safetensors.py \
		tests/checkpoints/readers/test_tensorflow.py tests/checkpoints/tensors/test_slices.py \
		tests/cli/test_transfers.py tests/datasets/formats tests/datasets/files tests/formats \
		tests/integrations/fsspec/test_abstract_suite.py tests/plugins/tffs_fsspec/test_generic.py

# botocore signs and checksums in another way when awscrt is installed.
crt: .venv-crt/.installed
	$(OVERLAID) -c "import botocore.compat as c; assert c.HAS_CRT"
	$(OVERLAID) -m pytest -q -n 2 $(ARGS) $(S3_TESTS)

# The interop tests install it themselves, but that would count against a test's timeout.
azurite:
	$(PYTHON) tests/support/azurite.py

interop: .venv-interop/.installed azurite
	.venv-interop/bin/pytest -q $(PARALLEL) --timeout 600 tests/interop $(ARGS)

# Many ranks, on the oldest torch that tffs supports.
old-torch: .venv-old-torch/.installed
	.venv-old-torch/bin/python -m tests.interop.any_torch_job

# Needs CUDA and NCCL, and uses every GPU of the machine.
gpu: .venv-interop/.installed
	.venv-interop/bin/python -m tests.interop.gpu_job cuda
	.venv-interop/bin/python -m benchmarks device

# About 30 minutes. SOAK_SECONDS and FUZZ_SECONDS shorten it.
stress: $(VENV)/.installed
	$(VENV)/bin/pip install -q atheris
	$(VENV)/bin/pytest -q -n 2 --dist worksteal --timeout 900 tests/stress $(ARGS)

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(call install,$(VENV)) -e '.[test,lint]'
	touch $@

.venv-floors/.installed: $(VENV)/.installed .ci/floors.py
	rm -rf $(@D) && mkdir $(@D)
	$(VENV)/bin/python .ci/floors.py >$(@D)/requirements.txt
	$(call install,$(VENV)) --target $(@D) -r $(@D)/requirements.txt
	touch $@

.venv-crt/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(call install,$(VENV)) --target $(@D) 'boto3[crt]'
	touch $@

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(call install,.venv-demo) -e '.[demo]'
	touch $@

# torch comes through pip, which may be set up to take a build without CUDA.
.venv-interop/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install -q --no-deps $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	$(call install,.venv-interop) -e '.[interop]'
	touch $@

# PyPI has no build of this torch without CUDA.
.venv-old-torch/.installed: pyproject.toml
	rm -rf $(@D)
	$(CONDA) create -q -y -p $(CURDIR)/$(@D) --override-channels -c conda-forge \
		python=3.12 pip pytorch-cpu=2.6 'libblas=*=*openblas'
	$(call install,$(@D)) -e .
	touch $@

.venv-bench/.installed: pyproject.toml $(wildcard benchmarks/requirements*.txt)
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e . -r benchmarks/requirements.txt
	.venv-bench/bin/pip install -q --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@
