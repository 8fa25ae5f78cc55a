"""What earlier releases stored must resume, and what later ones store must be left alone."""

import asyncio
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_hpc_provider._airflow.compat.encryption import get_fernet
from airflow_hpc_provider._airflow.state_store import TaskStore
from airflow_hpc_provider._core.model.ledger import FORMAT
from airflow_hpc_provider.exceptions import HpcError, StageFailed
from airflow_hpc_provider.hooks.slurm import SlurmHook
from airflow_hpc_provider.operators.slurm import SlurmOperator
from tests.compatibility.record import PLACEHOLDER, VAULT, first_event
from tests.conftest import QUICK

SAMPLES = sorted(Path(__file__).parent.glob("format-*"))


class StateStore(dict):
    def set(self, key, value, retention=None):
        self[key] = json.loads(json.dumps(value))

    def delete(self, key):
        self.pop(key, None)


class Stored:
    """A sample, put back in place. The DAG now says something else, as it may after an upgrade."""

    def __init__(self, sample, work_dir):
        def load(name):
            return json.loads((sample / f"{name}.json").read_text().replace(PLACEHOLDER, str(work_dir)))

        self.store, self.trigger, self.event = StateStore(load("state_store")), load("trigger"), load("event")
        work_dir.mkdir()
        subprocess.run(["tar", "--no-same-owner", "-xzf", sample / "stage_folder.tar.gz"], cwd=work_dir, check=True)
        (self.folder,) = work_dir.iterdir()
        self.xcoms = {}

    def resume(self, event):
        ti = SimpleNamespace(xcom_push=self.xcoms.__setitem__, try_number=1, max_tries=0)
        while True:
            operator = SlurmOperator(task_id="stage", conn_id="stored", command="echo changed")
            try:
                return operator.execute_complete({"ti": ti, "task_state_store": self.store}, event)
            except TaskDeferred as deferred:
                classpath, kwargs = deferred.trigger.serialize()
                event = asyncio.run(first_event({"classpath": classpath, "kwargs": kwargs}))


@pytest.fixture(params=SAMPLES, ids=[sample.name for sample in SAMPLES])
def stored(request, slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_STORED", json.dumps(slurm.connection(**QUICK)))
    monkeypatch.setenv("AIRFLOW_CONN_VAULT", json.dumps(VAULT))
    return Stored(request.param, tmp_path / "work")


def test_the_first_and_the_newest_format_have_samples():
    assert {"format-1", f"format-{FORMAT}"} <= {sample.name for sample in SAMPLES}


@pytest.mark.parametrize("start", ["trigger", "event"])
def test_stored_stage_resumes_to_its_end(stored, slurm, start):
    event = stored.event if start == "event" else asyncio.run(first_event(stored.trigger))
    with pytest.raises(StageFailed) as failure:
        stored.resume(event)
    done, again, broken = failure.value.result.job_statuses
    assert (done.status, done.attempts, done.stdout, done.outputs) == ("completed", 1, "said\n", {"out.json": [2]})
    assert (again.status, again.attempts) == ("completed", 2)
    assert (broken.reason, broken.return_code, broken.attempts) == ("exit_code", 3, 2)
    assert stored.xcoms["objectives"] == {"done": 1, "again": {"double": 42, "input": "kept"}}
    assert "--mem=100M" in str(slurm.faults.calls("sbatch"))


def test_stored_stage_takes_more_jobs_in_the_current_format(stored, tmp_path):
    ledger, store = stored.store["hpc.ledger"], TaskStore(stored.store, get_fernet)
    (folder := tmp_path / "state" / ledger["stage_id"]).mkdir(parents=True)
    for key in (name.removeprefix("hpc.") for name in stored.store):
        (folder / f"{key}.json").write_text(store.read(key))
    hook = SlurmHook("stored", folder.parent)
    hook.add_jobs(
        folder.name, [{"name": "new", "command": "cat out.json", "inputs": {"job": "done", "source": "out.json"}}]
    )
    ended = {job.name: job for job in hook.as_completed(folder.name, timeout=120)}
    assert {name: job.reason for name, job in ended.items()} == {
        "done": None,
        "again": None,
        "broken": "exit_code",
        "new": None,
    }
    assert json.loads(ended["new"].stdout) == [2]
    assert json.loads((folder / "ledger.json").read_text())["version"] == FORMAT


@pytest.mark.parametrize("part", ["ledger", "trigger", "event", "folder"])
def test_newer_format_is_refused_and_nothing_is_touched(stored, slurm, part):
    newer = {"ledger": stored.store["hpc.ledger"], "trigger": stored.trigger["kwargs"]["ledger"], "event": stored.event}
    if part == "folder":
        next(stored.folder.glob("format-*")).rename(stored.folder / "format-99")
    else:
        newer[part]["version"] = 99
    before = json.dumps(stored.store)
    with pytest.raises(HpcError, match=r"format 99.*No job was cancelled.*Upgrade"):
        stored.resume(asyncio.run(first_event(stored.trigger)) if part in ("trigger", "folder") else stored.event)
    assert json.dumps(stored.store) == before
    assert not slurm.faults.calls("scancel") + slurm.faults.calls("sbatch")
