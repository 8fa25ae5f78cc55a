# The setup scripts do nothing when they are up to date, so any target may depend on them.
PYTHON ?= python3
PYTEST_ARGS ?= -n 4 --dist loadgroup
BIN := .venv/bin
# The tests start hundreds of interpreters, each of which would compile the same files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help venv venv-dev system-packages setup lint test demo ui chaos bench
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

venv: ## Install Airflow and the provider in .venv; needs only Python
	@PYTHON="$(PYTHON)" scripts/setup-python.sh

demo: venv ## Run an example DAG through a throwaway Airflow; needs only Python
	@$(BIN)/python -m airflow_hpc_provider.demo

ui: venv ## Start Airflow on loopback with the examples and the demo's cluster
	@$(BIN)/python -m airflow_hpc_provider.ui --dags dags_examples

venv-dev:
	@PYTHON="$(PYTHON)" scripts/setup-python.sh dev

system-packages:
	@scripts/setup-system.sh

setup: system-packages venv-dev ## Install everything that the tests need
	@scripts/setup-conda-forge.sh apptainer
	@scripts/setup-conda-forge.sh conda
	@tests/standins/panda/setup.sh

lint: system-packages venv-dev ## Check style, types, imports and shell scripts
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck

test: setup lint ## Set up, lint and run the tests
	$(BIN)/pytest $(PYTEST_ARGS)

chaos: system-packages venv-dev ## Run 1,000 jobs through random faults, and count what went wrong
	$(BIN)/python -m tests.chaos

bench: system-packages venv-dev ## Measure against the peers
	$(BIN)/python -m benchmarks $(BENCH_ARGS)
