PYTHON ?= python3
VENV ?= .venv
# Set TORCH to choose a build, as in: make demo TORCH=torch==2.13.0
TORCH ?= torch
BIN = $(VENV)/bin

.PHONY: demo test test-oldest-ray lint docs site

demo: $(VENV)/.installed
	$(BIN)/stampede train dqn-cartpole

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

# The oldest Ray that pyproject.toml allows goes into a folder of its own, in front of the installed one.
OLDEST_RAY = $(shell sed -n 's/.*"ray\[default\]>=\([0-9.]*\).*/\1/p' pyproject.toml)
test-oldest-ray: $(VENV)/.installed-dev
	$(BIN)/pip install --no-deps --upgrade --target $(VENV)/oldest-ray ray==$(OLDEST_RAY)
	PYTHONPATH=$(abspath $(VENV)/oldest-ray) $(BIN)/pytest tests/end_to_end/test_isolation.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m stampede.service.config.reference > docs/configuration.md
	$(BIN)/python -m docs.api_reference > docs/api.md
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
