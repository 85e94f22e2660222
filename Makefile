PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-distributed test-hub lint bench bench-predict bench-data bench-quality

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest

test-distributed: install
	$(BIN)/pytest tests/distributed

test-hub: install
	$(BIN)/pytest -m hub

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.training --data $(DATA) $(ARGS)

bench-predict: install
	$(BIN)/python -m benchmarks.prediction --data $(DATA) $(ARGS)

bench-data: install
	$(BIN)/python -m benchmarks.data --data $(DATA)/clinc-domain $(ARGS)

bench-quality: install
	$(BIN)/python -m benchmarks.quality --data $(DATA) $(ARGS)
