PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: install install-dev mesa serve lint test test-quick lock

install:
	@PYTHON=$(PYTHON) scripts/install.sh runtime

install-dev:
	@PYTHON=$(PYTHON) scripts/install.sh dev

# Mesa's Adreno compiler and its software device, for the report's figures and for arithmetic=half.
mesa: install
	@scripts/install_mesa.sh .venv/mesa

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: install
	@exec $(BIN)/lowerdeck serve $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# Also whole networks and the long sweeps.
test-all: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "" $(ARGS)

test-quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not extended" --hypothesis-profile quick $(ARGS)

# Needs uv. The locks hold versions only, so they work with any package index.
lock:
	uv pip compile -q --python-version 3.11 --no-header --no-annotate pyproject.toml -o requirements/runtime.txt
	uv pip compile -q --python-version 3.11 --no-header --no-annotate pyproject.toml --extra dev \
		-c requirements/runtime.txt -o requirements/dev.txt
