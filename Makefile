# Each target sets up its own environment in .venv. With no NVIDIA driver, set TORCH to skip the CUDA download.
PYTHON ?= python3
TORCH ?= torch
# The commit that `make benchmark` runs beside: release 0.1.0.
BESIDE ?= 5afed52
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test exhaustive lint kernels gpu-check benchmark

demo: .venv/.installed
	$(BIN)/python train.py

test: .venv/.installed-test
	$(PYTEST) -m "not exhaustive and not compiles"

exhaustive: .venv/.installed-test
	$(PYTEST) -m exhaustive

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

kernels: .venv/.installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 5 -m compiles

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
