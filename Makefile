# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint interop stress bench

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/demo.py $(URL)

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n 2 $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

interop: .venv-interop/.installed
	.venv-interop/bin/pytest -q -n 2 --timeout 600 tests/interop $(ARGS)

# About 30 minutes. SOAK_SECONDS and FUZZ_SECONDS shorten it.
stress: $(VENV)/.installed
	$(VENV)/bin/pip install -q atheris
	$(VENV)/bin/pytest -q -n 2 --dist worksteal --timeout 900 tests/stress $(ARGS)

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e '.[test,lint]'
	touch $@

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e '.[demo]'
	touch $@

.venv-interop/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install -q -e '.[interop]'
	touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e . -r benchmarks/requirements.txt
	touch $@
