"""The contract for a scheduler in a `tests.rigs.unprivileged` rig, whose jobs run as another user."""

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.engine.watch import inspection
from tests.contract.suite import Contract, Site


class RigSite(Site):
    #: The commands that submit and that list, and what they say when they time out and when they refuse.
    submit: str
    status: str
    timed_out: str
    refusal: str

    def __init__(self, rig, **extras):
        self.rig, self.extras = rig, extras

    def connection(self, **extras):
        return self.rig.connection(**self.extras | extras)

    def live_jobs(self):
        return self.rig.live_jobs()

    def lose_next_reply(self):
        self.rig.faults.lose_reply(self.submit, self.timed_out)

    def refuse_next(self):
        self.rig.faults.fail(self.submit, self.refusal)

    def break_status(self, garbage):
        if garbage:
            self.rig.faults.garbage(self.status, times=None)
        else:
            self.rig.faults.fail(self.status, self.timed_out, times=None)

    def mend(self):
        self.rig.faults.lift()


class RigContract(Contract):
    @pytest.fixture
    def tmp_path(self, site):
        return site.rig.scratch()


def why_it_waits(hook, stage_id):
    """What `airflow hpc jobs` says of a stage's live jobs."""
    ledger = load_ledger(FolderStore(hook.state_dir / stage_id))
    [live] = portal.run(inspection.census(hook._watcher.scheduler, [(ledger, set())]))
    return " ".join(each.note or "" for each in live)
