PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL_FLAGS ?=
# tests/conftest.py puts the files in order.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install-test demo test test-quick test-avx2 lint benchmark

demo: $(VENV)/.core
	$(BIN)/daskgraphtex demo

install-test: $(VENV)/.test

test: $(VENV)/.test
	$(PYTEST)

test-quick: $(VENV)/.test
	$(PYTEST) -m "not slow"

# The kernels as a CPU without AVX-512 compiles them. Narrower registers round their sums differently.
test-avx2: $(VENV)/.test
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi2,+popcnt $(BIN)/pytest tests/kernels \
		tests/descriptors/test_multiscale.py tests/images/test_image.py tests/images/test_fingerprint.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.test
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) -e ".[benchmark]"
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py $(PARTS)

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) -e .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) -e ".[test,lint]"
	touch $@
