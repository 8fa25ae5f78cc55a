import pytest

from airflow_hpc_provider.hooks.gridengine import GridEngineHook
from tests.contract.random_faults import RandomFaults
from tests.contract.unprivileged import RigContract, RigSite


class GridEngineSite(RigSite):
    hook_class = GridEngineHook
    impossible = {"nodes": 2}
    submit, status = "qsub", "qstat"
    timed_out = "error: failed receiving gdi request response for mid=1 (got syncron message receive timeout error)."
    refusal = 'Unable to run job: job rejected: the requested project "p" does not exist\nExiting.'

    def kill_from_outside(self):
        for row in map(str.split, self.rig.run("qstat", "-s", "r").splitlines()[2:]):
            self.rig.run("qdel", ".".join([row[0], *row[9:]]), check=False)


class TestGridEngine(RigContract, RandomFaults):
    @pytest.fixture
    def site(self, gridengine):
        return GridEngineSite(gridengine)
