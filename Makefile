PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
WORKERS ?= 2

.PHONY: demo test lint docs benchmarks-quick miniatures

demo: .venv/tabicl.stamp
	$(BIN)/tfmcert certify tabicl-v2 --data diabetes --weights miniature --beside untrained --contexts 1

test: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal --benchmark-disable

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/python -m tfmcert_suites.reference > docs/figures.md

# Once each, to show that they still run. CONTRIBUTING.md has the full forms.
benchmarks-quick: export OMP_NUM_THREADS = 1
benchmarks-quick: .venv/dev.stamp
	$(BIN)/pytest suites/tfmcert_suites/benchmarks --benchmark-max-time=0.1 --benchmark-min-rounds=1 --benchmark-columns=min
	mkdir -p .asv/home
	HOME=$(CURDIR)/.asv/home $(BIN)/asv machine --yes > /dev/null
	HOME=$(CURDIR)/.asv/home TFMCERT_BENCHMARK_PIN=$$(grep ^tabicl constraints.txt) $(BIN)/asv run --python=same --quick --show-stderr

miniatures: .venv/dev.stamp
	$(BIN)/python -m tfmcert.training
	$(BIN)/python -m tfmcert.training --task classification

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/tabicl.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[tabicl]'
	touch $@

# tabdpt 1.3 cannot share an environment with 1.2, so its tests find it in a folder of its own.
.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/tabdpt-1.3 tabdpt==1.3.1
	touch $@
