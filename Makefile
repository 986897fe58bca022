PYTHON ?= python3
VENV ?= .venv
CONFIG ?= digits_cnn

.PHONY: train test test-long lint

train: $(VENV)/installed
	$(VENV)/bin/python train.py $(CONFIG)

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q -n auto

# Compares with PyTorch, ONNX Runtime and real checkpoints, which it downloads.
test-long: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[peers]"
	$(VENV)/bin/python -m pytest -q -n auto -m "peers or slow"

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[test,lint,text,translate]"
	touch $@
