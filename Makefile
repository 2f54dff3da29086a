# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
# There is a worker on every core, so a thread that spins while it waits takes another's time.
# Compiling makes many small allocations, which a deeper cache in malloc serves sooner.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.tcache_count=1000 $(BIN)/pytest -n auto --dist worksteal
# mypy and import-linter do not follow setuptools' package-dir, so they read links laid out like the installed package.
TREE := build/installed

.PHONY: demo test thorough architectures lint reference bench gpu-bundle tree

demo: .venv/.has-hub
	$(BIN)/fractalmm demo $${MODEL:+"$$MODEL"}

test: .venv/.has-test
	$(PYTEST)

thorough: .venv/.has-test
	$(PYTEST) -m 'not huge and not every_architecture' --hypothesis-profile thorough

architectures: .venv/.has-test
	$(PYTEST) tests/test_architectures.py tests/test_torch_parallel.py tests/test_fusing.py -m every_architecture

lint: .venv/.has-lint tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TREE) && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p fractalmm -p benchmarks
	cd $(TREE) && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache

reference: .venv/.has-test
	$(BIN)/python tests/reference_page.py > docs/reference.md

# OpenVINO asks for a NumPy below 2.6, which pip would search for ever to reconcile. It runs with ours.
bench: .venv/.has-bench
	$(PIP) --no-deps openvino
	$(BIN)/python -m benchmarks all

gpu-bundle: .venv/.has-cuda
	rm -rf build/gpu-bundle
	$(BIN)/python -m benchmarks gpu-bundle build/gpu-bundle

tree:
	rm -rf $(TREE)/fractalmm $(TREE)/benchmarks
	mkdir -p $(TREE)
	cp -rs $(abspath fractalmm benchmarks) $(TREE)
	cp -rs $(abspath ir schedules targets codegen) $(TREE)/fractalmm

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[$*]'
	touch $@
