"""clusterx's stand-in. HPC_ALL_PROFILES=1 runs every test on every profile."""

import pytest

from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from tests.contract.profiles import cannot, only
from tests.contract.suite import Contract, Site
from tests.standins.clusterx import PROFILES, ClusterxStandIn


class ClusterxSite(Site):
    hook_class = ClusterxHook
    impossible = {"account": "physics"}

    def __init__(self, platform, shared=True):
        self.platform = platform
        self.shared = shared

    def connection(self, **extras):
        settings = {"python": self.platform.python, "lookup_tries": 2, "lookup_interval": 0.1, "log_delay": 0.5}
        if self.shared:
            settings["work_dir"] = str(self.platform.shared)
        return {"conn_type": "clusterx", "extra": settings | extras}

    def live_jobs(self):
        return self.platform.live_jobs()

    def lose_next_reply(self):
        self.platform.arm("lost_reply")

    def refuse_next(self):
        self.platform.arm("refused")

    def break_status(self, garbage):
        self.platform.arm("status_garbage" if garbage else "status_fails", times=None)

    def mend(self):
        self.platform.lift()

    def kill_from_outside(self):
        for job in self.platform.live_jobs():
            self.platform.kill(job.id)


class TestClusterx(Contract):
    profile = "aliyun"
    shared = True

    @pytest.fixture
    def site(self):
        with ClusterxStandIn(PROFILES[self.profile]) as platform:
            yield ClusterxSite(platform, self.shared)


@only("cancel_stage", "lost_reply", "killed_from_outside")
class TestVolc(TestClusterx):
    profile = "volc"


@only("text_arrives", "lost_reply")
class TestBrainpp(TestClusterx):
    profile = "brainpp"


@only(
    "in_order", "one_failure", "timeout", "lost_reply", "refusal", "functions", "huge_log", "remote_input", "encoding"
)
@cannot("outputs need a shared folder", "stays_behind", "saved_on_windows", "files_go_in", "missing_and_unusable")
class TestWithoutSharedFolder(TestClusterx):
    shared = False
