"""`python -m tests.compatibility.record_stages FOLDER` saves the kinds of stage in `stages.py`.

Run it as root under `unshare --uts`: it renames its host to localhost, since jobs write theirs into their records.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from airflow.sdk.exceptions import TaskDeferred

from tests.compatibility import stages
from tests.compatibility.record_sites import rename_host
from tests.compatibility.task import POLICY, StateStore, context, first_event
from tests.rigs import apptainer
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for


def deferred(operator, run_id="run"):
    store = StateStore()
    with pytest.raises(TaskDeferred) as raised:
        operator.execute(stages.context_in(run_id, operator, store))
    trigger = json.loads(json.dumps(dict(zip(("classpath", "kwargs"), raised.value.trigger.serialize(), strict=True))))
    return {"state_store": store, "trigger": trigger}


def large(site, monkeypatch):
    stored = deferred(stages.large())
    wait_for(lambda: (site / "runs").exists() and len(stages.runs(site)) == stages.LARGE)
    return stored | {"event": first_event(stored["trigger"])}


def reused(site, monkeypatch):
    lender = stages.reusing(with_child=False, deferrable=False)
    lender.execute(context(lender, StateStore()))
    stored = deferred(stages.reusing(with_child=True), "second")
    return stored | {"event": first_event(stored["trigger"])}


def image(site, monkeypatch):
    with SlurmRig() as slurm, tempfile.TemporaryDirectory() as folder:
        stages.enter(site, monkeypatch, slurm)
        shutil.copy(apptainer.tiny_image(folder), site)
        stored = deferred(stages.contained(site))
        wait_for(lambda: len(slurm.live_jobs()) == 1)
        (site / "tiny.sif").unlink()
        return stored | {"sbatch": slurm.faults.calls("sbatch")[-1].args}


def hooks(site, monkeypatch):
    hook = stages.hook_at(site)
    done = {"name": "done", "command": f'{stages.COUNT}; echo 1 > "$HPC_OBJECTIVES"; echo said | tee out.txt'}
    listed = done | {"outputs": ["out.txt"]}
    broken = {"name": "broken", "command": f"{stages.COUNT}; echo why >&2; exit 3"}
    sent = done | {"outputs": [{"path": "out.txt", "download_to": str(site / "downloads")}]}
    ids = {
        "failed": hook.submit_stage("failed", [listed, broken], POLICY),
        "downloaded": hook.submit_stage("downloaded", [sent], POLICY | {"cleanup": "on_success"}),
        "grown": hook.submit_stage("grown", [listed], POLICY),
        "large": hook.submit_stage("large", None, stages.PACKED, jobs_from=stages.squares),
    }
    hook.add_jobs(
        ids["grown"], [{"name": "added", "command": "cat out.txt", "inputs": {"job": "done", "source": "out.txt"}}]
    )
    list(hook.as_completed(ids["grown"]))
    for each in ids.values():
        wait_for(lambda each=each: hook.check_stage_status(each).status in ("completed", "failed"))
    return {"ids": ids, "results": {name: hook.get_stage_results(each).model_dump() for name, each in ids.items()}}


if __name__ == "__main__":
    rename_host()
    target = Path(sys.argv[1]).absolute()
    for kind in (large, reused, image, hooks):
        with tempfile.TemporaryDirectory() as parent, pytest.MonkeyPatch.context() as patch:
            stages.enter(place := Path(parent, "site"), patch)
            stages.save(place, target / kind.__name__, **kind(place, patch))
