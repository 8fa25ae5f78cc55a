"""The contract's `Site` for any scheduler, by its name."""

import contextlib

from airflow_hpc_provider.hooks.lsf import LsfHook
from airflow_hpc_provider.hooks.pbs import PbsHook
from airflow_hpc_provider.testing._sshd import Sshd
from tests.contract import (
    test_bohrium,
    test_clusterx,
    test_gridengine,
    test_htcondor,
    test_local,
    test_slurm,
    test_unischeduler,
)
from tests.contract.command_site import CommandSite
from tests.schedulers.panda.site import panda_site
from tests.standins.bohrium import BohriumStandIn
from tests.standins.clusterx import ClusterxStandIn
from tests.standins.lsf import LsfStandIn
from tests.standins.pbs import PbsStandIn
from tests.standins.unischeduler import UniSchedulerStandIn


@contextlib.contextmanager
def site_of(scheduler, request):
    """Gives the site, and a folder to which its jobs can write."""
    fixture = request.getfixturevalue
    folder = fixture("tmp_path")
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        site = {
            "slurm": lambda: test_slurm.SlurmSite(fixture("slurm")),
            "pbs": lambda: CommandSite(PbsHook, enter(PbsStandIn())),
            "lsf": lambda: CommandSite(LsfHook, enter(LsfStandIn())),
            "unischeduler": lambda: test_unischeduler.UniSchedulerSite(enter(UniSchedulerStandIn()), enter(Sshd())),
            "gridengine": lambda: test_gridengine.GridEngineSite(fixture("gridengine")),
            "htcondor": lambda: test_htcondor.HTCondorSite(fixture("htcondor")),
            "local": lambda: test_local.LocalSite(folder),
            "clusterx": lambda: test_clusterx.ClusterxSite(enter(ClusterxStandIn())),
            "bohrium": lambda: test_bohrium.BohriumSite(enter(BohriumStandIn()), folder),
            "panda": lambda: enter(panda_site()),
        }[scheduler]()
        yield site, site.rig.scratch() if scheduler in ("gridengine", "htcondor") else folder
