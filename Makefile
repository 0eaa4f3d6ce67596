PYTHON ?= python3
VENV ?= .venv
# Set TORCH to choose a build, as in: make demo TORCH=torch==2.13.0
TORCH ?= torch
BIN = $(VENV)/bin

.PHONY: demo test lint docs site

demo: $(VENV)/.installed
	$(BIN)/stampede train dqn-cartpole

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m stampede.service.config.reference > docs/configuration.md
	$(BIN)/python -m benchmarks report

site: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH) -e '.[dev]'
	touch $@ $(VENV)/.installed
