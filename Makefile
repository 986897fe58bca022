PYTHON ?= python3
VENV ?= .venv
CONFIG ?= digits_cnn

.PHONY: train test lint

train: $(VENV)/installed
	$(VENV)/bin/python train.py $(CONFIG)

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q -n auto

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[test,lint,translate]"
	touch $@
