"""The contract on Bohrium's stand-in. Set HPC_ALL_PROFILES=1 to run all of it on every profile."""

import pytest

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from tests.contract.profiles import only
from tests.contract.standin_site import StandInSite
from tests.contract.suite import Contract
from tests.standins.bohrium import PROFILES, BohriumStandIn

# The rest of the contract is decided inside the job, where no quirk of the service reaches.
affected_by_quirks = only(
    "connection_test_says_what_answered",
    "one_failure_leaves_the_others_alone_and_is_explained",
    "cancel_stage_leaves_nothing_running",
    "lost_reply_runs_each_job_once",
    "refusal_is_final",
    "job_killed_from_outside_is_no_success",
    "files_go_in_and_come_out",
)


class BohriumSite(StandInSite):
    hook_class = BohriumHook
    impossible = {"gpus": 1}

    def __init__(self, service, folder):
        super().__init__(service)
        self.results_dir = folder / "results"

    def connection(self, **extras):
        return self.stand_in.connection(results_dir=str(self.results_dir), **extras)


class TestNewerHost(Contract):
    profile = "newer"

    @pytest.fixture
    def site(self, tmp_path):
        with BohriumStandIn(PROFILES[self.profile]) as service:
            yield BohriumSite(service, tmp_path)
            assert not service.key_leaks()


@affected_by_quirks
class TestOlderHost(TestNewerHost):
    profile = "older"


@affected_by_quirks
class TestMixedHost(TestNewerHost):
    profile = "mixed"
