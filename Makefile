PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS ?= -c constraints.txt

.PHONY: demo gpu test pytest card lint format docs bench bench-peak bench-stacks test-long test-torch test-install

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[hf]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) -e ".[dev]"
	touch $@

demo: $(VENV)/.demo
	$(BIN)/retape build
	$(BIN)/python examples/memory_cap.py

test: lint docs pytest card

pytest: $(VENV)/.dev
	$(BIN)/retape build
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup -q $(ARGS)

# The tests that take a device, on the simulated card. It has to be in place before torch is imported.
card: $(VENV)/.dev
	$(BIN)/retape build
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.card -q $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror src/retape/_torch/native/* tests/card/native/*
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i src/retape/_torch/native/* tests/card/native/*

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

# With huge pages, glibc's page faults stop dominating the noise.
bench: $(VENV)/.dev
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python benchmarks/memory.py $(ARGS)
	$(BIN)/python benchmarks/overhead.py

bench-peak: $(VENV)/.dev
	$(BIN)/python benchmarks/peak.py $(ARGS)

bench-stacks: $(VENV)/.dev
	$(BIN)/python -m benchmarks.stacks $(ARGS)

# Outside the virtual environment, whose torch is pinned and may not be built for the card.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

test-long:
	RETAPE_LONG_TESTS=1 $(MAKE) pytest card
	RETAPE_PROGRAMS=20000 $(MAKE) pytest ARGS=tests/generated/test_programs.py

# The suite against another torch, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(if $(TORCH),,$(error Name a version, as in: make test-torch TORCH=2.11.0))
	$(MAKE) pytest VENV=.venv-torch-$(TORCH) PINS=torch==$(TORCH)

test-install:
	PYTHON=$(PYTHON) bash tests/install.sh
