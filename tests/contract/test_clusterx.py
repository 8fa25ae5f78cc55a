"""clusterx's stand-in. HPC_ALL_PROFILES=1 runs every test on every profile."""

import pytest

from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from tests.contract.profiles import cannot, only
from tests.contract.standin_site import StandInSite
from tests.contract.suite import Contract
from tests.standins.clusterx import PROFILES, ClusterxStandIn


class ClusterxSite(StandInSite):
    hook_class = ClusterxHook
    impossible = {"account": "physics"}

    def __init__(self, platform, shared=True):
        super().__init__(platform)
        self.shared = shared

    def connection(self, **extras):
        settings = {"python": self.stand_in.python, "lookup_tries": 2, "lookup_interval": 0.1, "log_delay": 0.5}
        if self.shared:
            settings["work_dir"] = str(self.stand_in.shared)
        return {"conn_type": "clusterx", "extra": settings | extras}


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
    "in_scratch",
    "in_order",
    "one_failure",
    "timeout",
    "lost_reply",
    "refusal",
    "functions",
    "huge_log",
    "remote_input",
    "encoding",
)
@cannot("outputs need a shared folder", "stays_behind", "saved_on_windows", "files_go_in", "missing_and_unusable")
class TestWithoutSharedFolder(TestClusterx):
    shared = False
