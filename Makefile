PYTHON ?= $(shell command -v python3.15 || command -v python3.14 || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
unexport PYTHONDONTWRITEBYTECODE  # or each process that a test starts compiles the package again

.PHONY: demo test test-latest check bench chaos transfers soak incidents simulator fleet figures servers

demo: $(VENV)/.installed
	$(BIN)/poolwarden demo $(ARGS)

test: $(VENV)/.dev servers
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

test-latest: servers
	$(BIN)/python -m harness.latest -n 3 --dist worksteal $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.speed $(ARGS)

incidents: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.incidents $(ARGS)

simulator: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.simulator $(ARGS)

chaos: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.chaos $(ARGS)

transfers: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.transfers $(ARGS)

soak: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.transfers --soak $(ARGS)

fleet: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.fleet $(ARGS)

figures: $(VENV)/.dev servers
	$(BIN)/python -m benchmarks.manual $(ARGS)

servers: $(VENV)/.installed
	$(BIN)/python -m harness.install

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[all]' --group dev
	touch $@
