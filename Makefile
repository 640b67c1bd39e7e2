# Each target sets up its own environment in .venv. With no NVIDIA driver, set TORCH to skip the CUDA download.
PYTHON ?= python3
TORCH ?= torch
# The commit that `make benchmark` runs beside: release 0.2.0.
BESIDE ?= ff6d7f3
# The environment that `make lowest` empties and fills.
LOWEST ?= .venv/lowest
BIN := .venv/bin
PARALLEL := -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test exhaustive lint docs kernels lowest gpu-check benchmark

demo: .venv/.installed
	$(BIN)/python train.py

test: .venv/.installed-test
	$(BIN)/pytest $(PARALLEL) -m "not exhaustive and not compiles"

exhaustive: .venv/.installed-test
	$(BIN)/pytest $(PARALLEL) -m exhaustive

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-docs
	$(BIN)/mkdocs build --strict

kernels: .venv/.installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 5 -m compiles

# Every test at the declared lower bounds. PyTorch pins an older Triton than the kernels' bound, so both are tried.
lowest: UV := $(LOWEST)/bin/python -m uv --quiet pip
lowest: BOUNDS = $(UV) compile --resolution lowest-direct --no-deps pyproject.toml
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	$(BOUNDS) --extra onnx --extra serve --extra tune --extra xlsx -o $(LOWEST)/bounds.txt
	$(BOUNDS) --extra kernels -o $(LOWEST)/kernel-bounds.txt
	$(UV) install --compile-bytecode -c $(LOWEST)/bounds.txt -e ".[test,onnx]"
	$(LOWEST)/bin/pytest $(PARALLEL)
	$(UV) install --no-deps -r $(LOWEST)/kernel-bounds.txt
	$(LOWEST)/bin/pytest $(PARALLEL) tests/ops/kernels

gpu-check: .venv/.installed-test
	$(BIN)/python -m benchmarks gpu-check

benchmark: .venv/.installed-peers
	mkdir -p benchmark-results/$(BESIDE)
	git archive $(BESIDE) | tar -x -C benchmark-results/$(BESIDE)
	$(BIN)/python -m benchmarks speed benchmark-results/$(BESIDE) $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
