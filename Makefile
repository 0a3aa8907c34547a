PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/skinray demo

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
