PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup demo lint test test-all

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[cpu,dev]"
	touch $@

# Succeeds when the miscompile is found, which is exit status 1.
demo: setup
	$(BIN)/cinnbisect run examples/run_bert.sh --out cinnbisect-runs/demo --force; test $$? -eq 1
	@grep -q '"verdict": *"mismatch"' cinnbisect-runs/demo/report.json

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest -n 2 --dist worksteal

test-all: setup
	$(BIN)/pytest -n 2 --dist worksteal -m ""
