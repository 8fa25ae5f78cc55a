"""The stand-in for LSF."""

import pytest

from airflow_hpc_provider.hooks.lsf import LsfHook
from tests.contract.command_site import CommandSite
from tests.contract.random_faults import RandomFaults
from tests.contract.suite import Contract
from tests.standins.lsf import LsfStandIn


class TestLsf(Contract, RandomFaults):
    @pytest.fixture
    def site(self):
        with LsfStandIn() as cluster:
            yield CommandSite(LsfHook, cluster)
