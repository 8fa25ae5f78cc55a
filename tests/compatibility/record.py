"""`python -m tests.compatibility.record FOLDER` saves what this release stores for a deferred stage.

Run it once for each new format, with a DAG that needs that format. Of the stage's three jobs, one has completed
and two are due again, so resuming it needs all that was stored.
"""

import asyncio
import importlib
import json
import os
import sqlite3
import sys
import tarfile
from pathlib import Path

from airflow.sdk.serde import deserialize

from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for

PLACEHOLDER = "/WORK_DIR"
VAULT = {"conn_type": "generic", "password": "open-sesame"}
DAG = """
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator

def second_time_lucky(x):
    import os
    assert (os.environ["HPC_ATTEMPT"], os.environ["TOKEN"]) == ("2", "open-sesame")
    return {"double": 2 * x, "input": open("in.txt").read()}

with DAG("stored"):
    SlurmOperator(
        task_id="stage",
        conn_id="stored",
        policy={"retry_max": 1, "poll_interval": 1, "pack": {"cpus": 2, "memory": "100MB"}},
        jobs=[
            {"name": "done", "command": 'echo 1 > "$HPC_OBJECTIVES"; echo "[2]" > out.json; echo said',
             "outputs": [{"path": "out.json", "format": "json"}]},
            {"name": "again", "function": second_time_lucky, "params": {"x": 21},
             "inputs": [{"text": "kept", "path": "in.txt"}], "secrets": {"TOKEN": "conn:vault.password"}},
            {"name": "broken", "command": "exit 3", "resources": {"memory": "100MB"}},
        ],
    )
"""


async def first_event(trigger):
    module, _, name = trigger["classpath"].rpartition(".")
    return (await anext(getattr(importlib.import_module(module), name)(**trigger["kwargs"]).run())).payload


def anonymous(member):
    member.uname = member.gname = ""
    return member


def record(target):
    with SlurmRig() as slurm, AirflowRig(connections={"stored": slurm.connection(), "vault": VAULT}) as airflow:
        airflow.triggerers[0].stop()
        airflow.write_dag("stored.py", DAG)
        run = airflow.trigger("stored")
        airflow.wait_for_task(run, "stage", "deferred")
        wait_for(lambda: not slurm.live_jobs())
        with sqlite3.connect(airflow.home / "airflow.db") as database:
            classpath, kwargs = database.execute("select classpath, kwargs from trigger").fetchone()
        trigger = {"classpath": classpath, "kwargs": deserialize(json.loads(kwargs))}
        os.environ.update(AIRFLOW_CONN_STORED=json.dumps(slurm.connection()), AIRFLOW_CONN_VAULT=json.dumps(VAULT))
        stored = {
            "state_store": airflow.state_store(run, "stage"),
            "trigger": trigger,
            "event": asyncio.run(first_event(trigger)),
        }
        target.mkdir()
        for name, value in stored.items():
            text = json.dumps(value, indent=1).replace(str(slurm.work_dir), PLACEHOLDER)
            (target / f"{name}.json").write_text(text + "\n")
        with tarfile.open(target / "stage_folder.tar.gz", "w:gz") as archive:
            for folder in Path(slurm.work_dir).iterdir():
                archive.add(folder, folder.name, filter=anonymous)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
