"""A short contract on the older releases of Slurm. `make test-slurm` runs the whole suite on each."""

import pytest

from airflow_hpc_provider import Job, Policy
from tests.cli.conftest import check, hpc, not_ok  # noqa: F401
from tests.conftest import QUICK
from tests.contract import test_slurm
from tests.contract.profiles import only
from tests.contract.suite import FAST, Contract, endings, finish
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

OWN = ("throttles", "accounting", "check_passes")


@only("each_jobs_result", "one_failure", "cancel_stage", "cancel_job", "lost_reply", "killed_from_outside", *OWN)
class TestOlderRelease(Contract):
    @pytest.fixture(
        scope="class",
        params=[pytest.param(each, marks=pytest.mark.xdist_group(f"slurm_{each}")) for each in ("20.11", "22.05")],
    )
    @classmethod
    def rig(cls, request):
        with SlurmRig(release=request.param, accounting=True, config=["MaxArraySize=4"]) as rig:
            assert request.param in rig.run("sbatch", "--version")
            yield rig

    @pytest.fixture
    def site(self, rig):
        yield test_slurm.SlurmSite(rig)
        rig.reset()

    def test_arrays_are_split_and_their_throttles_moved(self, hook, rig, trace):
        command = f"echo +1 >> {trace.here}/load; sleep 0.5; echo -1 >> {trace.here}/load"
        jobs = [Job(command=command, resources={"gpus": 0})] * 6
        assert hook.run_stage("s", jobs, Policy(FAST, max_concurrent=2)).success
        steps = list(map(int, trace.lines("load")))
        assert (len(steps), len(rig.faults.calls("sbatch"))) == (12, 2)
        assert max(sum(steps[:end]) for end in range(13)) <= 2

    def test_accounting_speaks_for_a_script_that_has_aged_out(self, hook, rig):
        stage_id = hook.submit_stage("s", [Job(command="#SBATCH -p down -J mine\ntrue")], FAST)
        (job,) = rig.live_jobs()
        rig.run("scancel", job.id)
        # For some seconds, its name there is "allocation".
        wait_for(lambda: "mine|CANCELLED" in rig.run("sacct", "-nPoJobName,State", "-j", job.id))
        rig.faults.rewrite("squeue", "2,$d", times=None)
        assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")]

    def test_check_passes(self, site, check):  # noqa: F811
        code, checks = check(site.connection(**QUICK), "--submit")
        assert (code, not_ok(checks)) == (0, {})
