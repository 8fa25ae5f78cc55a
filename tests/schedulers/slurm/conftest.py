import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import Trace


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, slurm.connection(**QUICK))


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path / "trace")
