PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint requirements.lock --editable

.PHONY: install demo test test-slow lint lock api-docs

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/deeppose demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

api-docs: $(VENV)/.dev
	$(BIN)/python -m tools.api_reference

# Needs uv. One file pins every supported Python and platform.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-annotate --no-header \
		pyproject.toml --output-file requirements.lock

$(VENV)/.installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) '.[dev]'
	touch $@
