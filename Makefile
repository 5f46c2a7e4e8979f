PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup demo lint test test-all test-slow test-versions accuracy bench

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

test-all: test test-slow

test-slow: setup
	$(BIN)/pytest -n 2 --dist worksteal -m slow

VERSIONS := 3.0.0 3.1.1 3.2.2

.venv-paddle-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet paddlepaddle==$* setuptools
	touch $@

test-versions: setup $(VERSIONS:%=.venv-paddle-%/installed)
	$(BIN)/pytest -n 2 -m slow tests/agent/test_versions.py

SUITES := locate static bisect reduce kernels symptom cinn campaign sweep

# Prints each suite's figures, and fails at the end if one does not hold. `make accuracy SUITES=static` runs one.
accuracy: setup
	@failed=; for suite in $(SUITES); do \
		scorer="score.py $$suite"; case $$suite in campaign|sweep) scorer=$$suite/run.py;; esac; \
		$(BIN)/python benchmarks/accuracy/$$scorer || failed="$$failed $$suite"; \
	done; test -z "$$failed" || { echo "These suites do not hold:$$failed"; exit 1; }

bench: setup
	$(BIN)/python benchmarks/full_size.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/nan_logs.py
	$(BIN)/python benchmarks/saved_tensors.py
	$(BIN)/python benchmarks/report_size.py
