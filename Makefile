# The setup scripts do nothing when they are up to date, so any target may depend on them.
PYTHON ?= python3
PYTEST_ARGS ?= -n 4 --dist loadgroup
BIN := .venv/bin
# What most depends on the versions of Airflow and of the libraries that it pins.
SHORT_SUITE := tests/operators/test_compat.py tests/operators/test_defer_race.py tests/compatibility/test_surface.py \
	tests/docs/test_examples.py::test_whole_dags_run_under_airflow tests/transports/test_logins.py \
	tests/cli/test_sweep.py::test_jobs_and_sweep_know_a_mapped_task_by_its_index \
	tests/cli/test_check.py::test_flag_names_the_scheduler_behind_an_ssh_connection
SLURM_RELEASES ?= 20.11 22.05 24.11 26.05
SLURM_SUITE := tests/contract/test_slurm.py tests/schedulers/slurm tests/cli/test_check.py tests/sources/test_scripts.py \
	tests/sources/test_as_sbatch.py tests/contract/test_slurm_rest.py::TestSlurmRest
# The tests start hundreds of interpreters, each of which would compile the same files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help venv venv-dev system-packages setup lint quick test test-slurm test-airflow-3.3.1 test-airflow-3.4 demo ui chaos bench
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9.-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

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
	@scripts/setup-conda-forge.sh lmod
	@scripts/setup-conda-forge.sh python=3.6
	@scripts/setup-slurm.sh 20.11 24.11
	@scripts/setup-gridengine.sh
	@scripts/setup-htcondor.sh
	@tests/standins/panda/setup.sh
	@tests/daily/setup.sh
	@scripts/setup-conda-forge.sh mysql-server mysqld
	@tests/databases/setup.sh

lint: system-packages venv-dev ## Check style, types, imports and shell scripts
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck

quick: lint ## Lint, and run every test that needs no daemon
	$(BIN)/pytest --quick -n 2 -q -rf

test: setup lint ## Set up, lint and run the tests
	$(BIN)/pytest $(PYTEST_ARGS)

test-slurm: setup ## Run the Slurm suite on each release
	@scripts/setup-slurm.sh 26.05
	for release in $(SLURM_RELEASES); do HPC_SLURM=$$release $(BIN)/pytest $(PYTEST_ARGS) $(SLURM_SUITE) || exit; done

test-airflow-3.3.1: setup ## Run a short suite under the constraints of Airflow 3.3.1
	@PYTHON="$(PYTHON)" scripts/setup-python.sh dev 3.3.1
	.venv-3.3.1/bin/pytest -n 2 --dist loadgroup $(SHORT_SUITE)

test-airflow-3.4: setup ## Test the operators, packing, the command line and the tab on Airflow 3.4
	@PYTHON="$(PYTHON)" scripts/setup-python.sh dev 3.4.1
	.venv-3.4.1/bin/pytest $(PYTEST_ARGS) tests/operators tests/cli tests/ui tests/decorators tests/docs \
		tests/packing/test_large.py tests/compatibility/test_stages.py

chaos: setup ## Run 100,000 simulated jobs, and 1,500 real ones, through random faults
	$(BIN)/python -m tests.engine.simulation
	for seed in 201 202 203; do $(BIN)/python -m tests.chaos --seed $$seed || exit; done

bench: setup ## Measure against the peers
	$(BIN)/python -m benchmarks $(BENCH_ARGS)
