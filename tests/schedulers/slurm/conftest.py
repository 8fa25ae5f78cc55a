import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK


@pytest.fixture
def hook(slurm, make_hook):
    return make_hook(SlurmHook, slurm.connection(**QUICK))
