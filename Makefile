PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run test lint bench gpu-check

run: $(VENV)/installed
	$(VENV)/bin/doraserve serve $(MODEL) --adapter-dir examples/adapters $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/installed-dev
	$(VENV)/bin/python -m benchmarks.serving $(ARGS)

# Installs nothing: it runs on the PYTHON that a GPU host already has.
gpu-check:
	PYTHONPATH=adapters:server:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/installed
