"""The contract on Bohrium's stand-in. Set HPC_ALL_PROFILES=1 to run all of it on every profile."""

import os

import pytest

from airflow_hpc_provider.hooks.bohrium import BohriumHook
from tests.contract.suite import Contract, Site
from tests.standins.bohrium import PROFILES, BohriumStandIn

# The rest of the contract is decided inside the job, where no quirk of the service reaches.
AFFECTED_BY_QUIRKS = {
    "test_connection_test_says_what_answered",
    "test_one_failure_leaves_the_others_alone_and_is_explained",
    "test_cancel_stage_leaves_nothing_running",
    "test_lost_reply_runs_each_job_once",
    "test_refusal_is_final",
    "test_job_killed_from_outside_is_no_success",
    "test_files_go_in_and_come_out",
}


class BohriumSite(Site):
    hook_class = BohriumHook
    impossible = {"gpus": 1}

    def __init__(self, service, folder):
        self.service = service
        self.results_dir = folder / "results"

    def connection(self, **extras):
        return self.service.connection(results_dir=str(self.results_dir), **extras)

    def live_jobs(self):
        return self.service.live_jobs()

    def lose_next_reply(self):
        self.service.arm("lost_reply")

    def refuse_next(self):
        self.service.arm("refused")

    def break_status(self, garbage):
        self.service.arm("status_garbage" if garbage else "status_fails", None)

    def mend(self):
        self.service.lift()

    def kill_from_outside(self):
        for job in self.service.live_jobs():
            self.service.kill(job.id)


class OnProfile(Contract):
    __test__ = False

    def __init_subclass__(cls, profile, whole=False):
        cls.__test__, cls.profile = True, profile
        if not (whole or os.environ.get("HPC_ALL_PROFILES")):
            for name in {name for name in dir(Contract) if name.startswith("test_")} - AFFECTED_BY_QUIRKS:
                setattr(cls, name, None)

    @pytest.fixture
    def site(self, tmp_path):
        with BohriumStandIn(PROFILES[self.profile]) as service:
            yield BohriumSite(service, tmp_path)
            assert not service.key_leaks()


class TestNewerHost(OnProfile, profile="newer", whole=True):
    pass


class TestOlderHost(OnProfile, profile="older"):
    pass


class TestMixedHost(OnProfile, profile="mixed"):
    pass
