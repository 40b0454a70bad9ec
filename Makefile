PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With huge pages, the compiler's heap takes fewer faults.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864 \
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile --no-loadscope-reorder --durations=15
# Packages are installed without bytecode, so Python must keep what it compiles, or every process starts slowly.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-long lint install

demo: install
	JAX_PLATFORMS=cpu $(BIN)/mrsearch train --config=demo --workdir=runs/demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not long"

test-slow: $(VENV)/.slow
	$(PYTEST) -m slow

test-all: $(VENV)/.slow
	$(PYTEST) -m "not long"

test-long: $(VENV)/.slow
	$(PYTEST) -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run launch/*.sh launch/lib/*.sh

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -r requirements.txt -e .
	touch $@

$(VENV)/.dev: requirements-dev.txt requirements-isolated.txt requirements-tpu.txt $(VENV)/.installed
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	rm -rf $(VENV)/isolated
	$(BIN)/pip install -q --no-compile --no-deps --target $(VENV)/isolated -r requirements-isolated.txt
	$(BIN)/pip install -q --no-compile --no-deps -r requirements-tpu.txt || echo "No TPU compiler: its tests will skip."
	touch $@

$(VENV)/.slow: requirements-slow.txt $(VENV)/.dev
	$(BIN)/pip install -q --no-compile -r requirements-slow.txt
	touch $@
