import pytest

from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK


def connection(folder, **extras):
    return {"conn_type": "local", "extra": {"work_dir": str(folder / "work"), "cpus": 8, **QUICK, **extras}}


@pytest.fixture
def hook(make_hook, tmp_path):
    return make_hook(LocalHook, connection(tmp_path))
