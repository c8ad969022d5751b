PYTHON ?= python3
BIN := .venv/bin
# Compiling only the modules that are imported, and once, saves a first run over a minute.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test quick lint pytest gpu-check

demo: .venv/installed
	$(BIN)/sayso train quickstart output=runs/demo
	$(BIN)/sayso eval runs/demo --episodes 200

test: lint pytest

pytest: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

quick: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: .venv/installed
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[test]'
	touch $@ .venv/installed
