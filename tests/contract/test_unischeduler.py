"""UniScheduler's stand-in, behind a real sshd. HPC_ALL_PROFILES=1 runs every test on every profile."""

import pytest

from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.contract.profiles import only
from tests.contract.standin_site import StandInSite
from tests.contract.suite import Contract
from tests.standins.unischeduler import PROFILES, UniSchedulerStandIn


class UniSchedulerSite(StandInSite):
    hook_class = UniSchedulerHook
    impossible = {"options": {"I": True}}

    def __init__(self, cluster, sshd):
        super().__init__(cluster)
        self.sshd = sshd

    def connection(self, **extras):
        return self.sshd.connection("unischeduler", login_setup=self.stand_in.login_setup, **extras)


@pytest.fixture(scope="module")
def sshd():
    with Sshd() as server:
        yield server


class TestUniScheduler(Contract):
    profile = "lsf_like"

    @pytest.fixture
    def site(self, sshd):
        with UniSchedulerStandIn(PROFILES[self.profile]) as cluster:
            yield UniSchedulerSite(cluster, sshd)


AFFECTED = ("connection_test", "in_order", "text_arrives", "cancel_job", "lost_reply", "killed_from_outside")


@only(*AFFECTED)
class TestTerse(TestUniScheduler):
    profile = "terse"


@only(*AFFECTED, "environment_stays_behind", "one_failure")
class TestOld(TestUniScheduler):
    profile = "old"
