"""Fixtures for all tests. Importing Airflow reads its home, so that is moved aside first."""

import atexit
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-home-")
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)
# A shell starts its background jobs with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402

from tests.rigs.airflow import AirflowRig  # noqa: E402
from tests.rigs.gridengine import GridEngineRig  # noqa: E402
from tests.rigs.htcondor import HTCondorRig  # noqa: E402
from tests.rigs.slurm import SlurmRig  # noqa: E402

pytest.register_assert_rewrite("tests.contract.suite", "tests.contract.packing", "tests.contract.random_faults")

EXAMPLES = Path(__file__).parents[1] / "dags_examples"
# Short waits, for the extras of a connection.
QUICK = {"min_poll_interval": 0.2, "grace_period": 4}


@pytest.fixture
def make_hook(monkeypatch, tmp_path):
    """`make_hook(SlurmHook, connection)`: a hook on that connection (as JSON), with its ledgers in `tmp_path`."""
    numbers = itertools.count()
    hooks = []

    def make(hook_class, connection):
        conn_id = f"site_{next(numbers)}"
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(connection))
        hooks.append(hook_class(conn_id, state_dir=tmp_path / "ledgers"))
        return hooks[-1]

    yield make
    for hook in hooks:
        hook._close()


@pytest.fixture
def trace(tmp_path):
    """A `Trace`, whose waiting jobs are let go when the test ends."""
    # The suite imports this file.
    from tests.contract.suite import Trace

    trace = Trace(tmp_path / "trace")
    yield trace
    trace.go()


@pytest.fixture(scope="session")
def _slurm():
    with SlurmRig() as rig:
        yield rig


@pytest.fixture(scope="session")
def _accounted_slurm():
    with SlurmRig(accounting=True) as rig:
        yield rig


@pytest.fixture
def slurm(_slurm):
    """A real Slurm with no accounting, with no jobs, faults or counts from earlier tests."""
    yield _slurm
    _slurm.reset()


@pytest.fixture
def accounted_slurm(_accounted_slurm):
    yield _accounted_slurm
    _accounted_slurm.reset()


# Not for the session: these schedule every second, which costs CPU while they are idle.
@pytest.fixture(scope="module")
def _gridengine():
    with GridEngineRig() as rig:
        yield rig


@pytest.fixture
def gridengine(_gridengine):
    """A real Grid Engine, with no jobs or faults from earlier tests. Its jobs can write to `scratch()`."""
    with _gridengine.for_one_test():
        yield _gridengine


@pytest.fixture(scope="module")
def _htcondor():
    with HTCondorRig() as rig:
        yield rig


@pytest.fixture
def htcondor(_htcondor):
    """Likewise, a real HTCondor."""
    with _htcondor.for_one_test():
        yield _htcondor


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test that starts a process or a server")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_no_daemon: starts processes, and is run by --quick all the same")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    def importing():
        """Some libraries probe for IPv6 as they load, and an import that is cut short fails later tests."""
        return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(None))

    def refuse(event, _):
        starts = event in ("subprocess.Popen", "socket.bind") and threading.current_thread() is threading.main_thread()
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        if starts and test and test not in exempt and not importing():
            pytest.skip("needs a daemon")

    exempt = {item.nodeid for item in session.items if item.get_closest_marker("needs_no_daemon")}
    if session.config.option.quick:
        sys.addaudithook(refuse)
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """An Airflow is slow to start and costs CPU while idle, so one process takes all tests that share it.

    Those that start their own take turns, in the group "own_airflow".
    """
    for item in items:
        if config.option.quick and "make_hook" in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="needs a daemon"))
        if "airflow" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("airflow"))


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    """A running Airflow, shared by this process's tests. Give your DAGs and connections ids of their own."""
    # Airflow's components import plugins as they start, which spares each forked worker and DAG parser this import.
    plugins = tmp_path_factory.mktemp("plugins")
    (plugins / "preload.py").write_text("import airflow_hpc_provider.operators.slurm\n")
    with AirflowRig(config={"core.plugins_folder": plugins}) as rig:
        yield rig


@pytest.fixture
def run_example(airflow):
    """`run_example("example_stage", cluster=connection)` runs that DAG of dags_examples, and wants it to succeed."""

    def run(dag_id, conf=None, **connections):
        for conn_id, connection in connections.items():
            airflow.add_connection(conn_id, connection)
        for folder in filter(Path.is_dir, EXAMPLES.iterdir()):
            shutil.copytree(folder, airflow.dags_folder / folder.name, dirs_exist_ok=True)
        airflow.write_dag(f"{dag_id}.py", (EXAMPLES / f"{dag_id}.py").read_text())
        run = airflow.trigger(dag_id, conf)
        assert airflow.wait_for_run(run) == "success", airflow.failures(run)
        return run

    return run
