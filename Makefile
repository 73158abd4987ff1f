PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint

demo: .venv/.installed
	$(BIN)/unhaze demo

test: .venv/.installed-dev
	$(BIN)/pytest -m "not slow"

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv. PyTorch is large, so the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable ".[azure,dev,gcs,heic,hub,postgres]"
	touch $@
