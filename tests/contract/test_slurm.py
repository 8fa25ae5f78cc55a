import pytest

from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.contract.profiles import only
from tests.contract.suite import Contract, Site


class SlurmSite(Site):
    hook_class = SlurmHook
    impossible = {"options": {"wait": True}}

    def __init__(self, rig):
        self.rig = rig

    def connection(self, **extras):
        return self.rig.connection(**extras)

    def live_jobs(self):
        return self.rig.live_jobs()

    def lose_next_reply(self):
        self.rig.faults.lose_reply("sbatch", times=1)

    def refuse_next(self):
        self.rig.faults.fail("sbatch", "sbatch: error: Batch job submission failed: Invalid account", times=1)

    def break_status(self, garbage):
        (self.rig.faults.garbage if garbage else self.rig.faults.fail)("squeue", times=None)

    def mend(self):
        self.rig.faults.lift()

    def kill_from_outside(self):
        self.rig.run("scancel", "--state=RUNNING")


class TestSlurm(Contract):
    @pytest.fixture
    def site(self, slurm):
        return SlurmSite(slurm)


# The rest is decided by the engine or inside the job, where accounting does not reach.
@only("in_order", "one_failure", "cancel", "lost_reply", "broken_status", "killed_from_outside", "timeout", "fail_fast")
class TestSlurmWithAccounting(Contract):
    @pytest.fixture
    def site(self, accounted_slurm):
        return SlurmSite(accounted_slurm)
