"""UniScheduler's stand-in, behind a real sshd. HPC_ALL_PROFILES=1 runs every test on every profile."""

import pytest

from airflow_hpc_provider.hooks.unischeduler import UniSchedulerHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.contract.profiles import only
from tests.contract.suite import Contract, Site
from tests.standins.unischeduler import PROFILES, UniSchedulerStandIn


class UniSchedulerSite(Site):
    hook_class = UniSchedulerHook
    impossible = {"options": {"I": True}}

    def __init__(self, cluster, sshd):
        self.cluster = cluster
        self.sshd = sshd

    def connection(self, **extras):
        return self.sshd.connection("unischeduler", login_setup=self.cluster.login_setup, **extras)

    def live_jobs(self):
        return self.cluster.live_jobs()

    def lose_next_reply(self):
        self.cluster.arm("lost_reply")

    def refuse_next(self):
        self.cluster.arm("refused")

    def break_status(self, garbage):
        self.cluster.arm("status_garbage" if garbage else "status_fails", times=None)

    def mend(self):
        self.cluster.lift()

    def kill_from_outside(self):
        for job in self.cluster.live_jobs():
            self.cluster.kill(job.id)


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
