"""A user's rerun while the stage runs, on the Local scheduler, at the worst moments."""

import asyncio
import json
import logging
from pathlib import Path

import pytest

from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import LEDGER, FolderStore, load_ledger
from airflow_hpc_provider._core.engine.steps import orders
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.watcher import Watcher
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.ui import actions
from tests.conftest import QUICK
from tests.contract.suite import FAST
from tests.engine.memory import Crash


class Unlucky(FolderStore):
    """A rerun arrives at the last moment at which the tab accepts one, and the worker dies as it stores that."""

    is_stored = has_died = False

    def write(self, key, text):
        ledger = Ledger.load(json.loads(text)) if key == LEDGER else None
        if ledger and orders.is_too_late(ledger) and not orders.given(self):
            orders.give(self, orders.Order(id="1", action="rerun", names=["a"], stage_id=ledger.stage_id, try_number=1))
        dies = ledger and ledger.current.orders_done and not self.has_died
        if self.is_stored or not dies:
            super().write(key, text)
        if dies:
            self.has_died = True
            raise Crash


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_last_moment_rerun_happens_once_and_a_dying_worker_moves_no_completed_job(tmp_path, is_stored):
    store, runs = Unlucky(tmp_path), tmp_path / "runs"
    store.is_stored = is_stored
    job = {"name": "a", "command": f"echo >> {runs}; [ ! -e made ] && wc -l < {runs} > made", "outputs": "made"}
    child = {"command": "cat made >> seen", "inputs": {"job": "a", "source": "made"}, "outputs": "seen"}

    async def work():
        watcher = Watcher(LocalHook.scheduler_class(Endpoint(extra={**QUICK, "work_dir": str(tmp_path / "work")})))
        ledger = load_ledger(store) or Ledger(stage_name="s", scheduler="local")
        stage = Stage(Tracker(watcher, ledger, logging.getLogger(__name__)), store, Storage(Path(), Path))
        try:
            return await stage.run(lambda: Declaration([job, child], None, FAST))
        finally:
            await watcher.close()

    with pytest.raises(Crash):
        asyncio.run(work())
    (folder,) = tmp_path.glob("work/*/jobs/0")
    assert progress_of(load_ledger(store)).completed == (0 if is_stored else 2)
    assert (folder / "work/made").read_text() == "1\n"

    statuses = asyncio.run(work()).job_statuses
    assert [(each.status, *each.outputs.values()) for each in statuses] == [("completed", "2\n")] * 2
    assert [each.read_text() for each in folder.glob("work.*/made")] == ["1\n"]

    late = actions.Wish(run_id="run", task_id="task", id="2", try_number=1, names=["a"])
    with pytest.raises(InvalidStage, match="the task is about to"):
        actions._checked(StageLogs(store, load_ledger(store)), "rerun", late)
