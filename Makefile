PYTHON ?= python3.11
BIN := .venv/bin

.PHONY: install install-dev install-all mesa serve lint test test-all lock

install:
	@PYTHON=$(PYTHON) scripts/install.sh runtime

# Also installs the linters, and the tools of `make test`.
install-dev:
	@PYTHON=$(PYTHON) scripts/install.sh dev

# Also installs what only the extended tests and the benchmarks need.
install-all: install-dev
	@PYTHON=$(PYTHON) scripts/install.sh all

# Installs Mesa's Adreno compiler, for the report's register counts, and its software device, to verify arithmetic=half.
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

# Also runs the tests marked `extended`: whole networks, long sweeps and further variants.
test-all: install-all lint
	$(BIN)/pytest -n 2 --dist worksteal -m "" $(ARGS)

# Needs uv. The locks hold versions only, so they work with any package index.
lock:
	uv pip compile -q --python-version 3.11 --no-header --no-annotate pyproject.toml -o requirements/runtime.txt
	uv pip compile -q --python-version 3.11 --no-header --no-annotate pyproject.toml --extra dev \
		-c requirements/runtime.txt -o requirements/dev.txt
