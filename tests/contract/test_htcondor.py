import pytest

from airflow_hpc_provider.hooks.htcondor import HTCondorHook
from tests.contract.profiles import only
from tests.contract.random_faults import RandomFaults
from tests.contract.unprivileged import RigContract, RigSite


class HTCondorSite(RigSite):
    hook_class = HTCondorHook
    impossible = {"nodes": 2}
    submit, status = "condor_submit", "condor_q"
    timed_out = "SECMAN:2007:Failed to end classad message."
    refusal = "ERROR: Submit requirement NotTooLong evaluated to non-boolean."

    def kill_from_outside(self):
        self.rig.run("condor_rm", "-constraint", "JobStatus == 2", check=False)


class TestHTCondor(RigContract, RandomFaults):
    @pytest.fixture
    def site(self, htcondor):
        return HTCondorSite(htcondor)


@only(
    "in_order",
    "one_failure",
    "cancel_stage",
    "lost_reply",
    "files_go_in",
    "source_dir",
    "pickled_objects",
    "missing_and_unusable",
    "files_pass",
    "slices",
    "packed_jobs",
    "remote_input",
)
class TestHTCondorWithParcels(RigContract, RandomFaults):
    @pytest.fixture
    def site(self, htcondor):
        return HTCondorSite(htcondor, shared_folder=False)
