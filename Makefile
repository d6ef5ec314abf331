PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint bench stubs

demo: .venv/base
	$(BIN)/airtakt demo

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/interfaces/released/proto.binpb
	$(BIN)/python scripts/generate_stubs.py --check

bench: .venv/dev
	$(BIN)/python benchmarks/all.py

stubs: .venv/dev
	$(BIN)/python scripts/generate_stubs.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	@echo "Installing airtakt into .venv ..."
	$(INSTALL) --editable .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing airtakt and its development tools into .venv ..."
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/base
