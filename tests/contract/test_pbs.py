"""The stand-in for PBS. HPC_ALL_PROFILES=1 runs every test on Torque, and without a history, too."""

import pytest

from airflow_hpc_provider.hooks.pbs import PbsHook
from tests.contract.command_site import CommandSite
from tests.contract.profiles import only
from tests.contract.random_faults import RandomFaults
from tests.contract.suite import Contract
from tests.standins.pbs import PbsStandIn


class TestPbs(Contract, RandomFaults):
    torque, history = False, True

    @pytest.fixture
    def site(self):
        with PbsStandIn(torque=self.torque, history=self.history) as cluster:
            yield CommandSite(PbsHook, cluster, torque=self.torque)


@only("one_failure")
class TestWithoutHistory(TestPbs):
    history = False


@only("one_failure", "cancel_job", "lost_reply")
class TestTorque(TestPbs):
    torque = True
