import pytest

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from tests.conftest import QUICK
from tests.standins.bohrium import PROFILES, BohriumStandIn


@pytest.fixture
def bohrium(request):
    """The stand-in, on the profile that a test names as this fixture's parameter."""
    with BohriumStandIn(PROFILES[getattr(request, "param", "older")]) as service:
        yield service
        assert not service.key_leaks()


@pytest.fixture
def hook_with(bohrium, make_hook, tmp_path):
    def make(**extras):
        extras = {**QUICK, "grace_period": 1, "results_dir": str(tmp_path / "results"), **extras}
        return make_hook(BohriumHook, bohrium.connection(**extras))

    return make


@pytest.fixture
def hook(hook_with):
    return hook_with()
