"""Large and many stages on a real Slurm, without running all their jobs. The benchmarks use these too."""

import asyncio
import secrets
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.triggers.slurm import SlurmTrigger


def waiting_jobs(count):
    """Different commands, for a connection whose default queue is `down`."""
    return [{"name": f"t{number}", "command": f'echo {number} | tee "$HPC_OBJECTIVES"'} for number in range(count)]


def on_down(cluster, **extras):
    return cluster.connection(job_defaults={"resources": {"queue": "down"}}, **extras)


def ledger_of(hook, stage_id):
    return load_ledger(FolderStore(hook.state_dir / stage_id))


def folder_of(ledger):
    return Path(ledger.handle["folder"])


def clones(cluster, ledger, count):
    """Copies of a queued stage of one job, each with a folder, a token and a queued job of its own."""

    def clone(_):
        twin = ledger.model_copy(deep=True, update={"stage_id": uuid.uuid4().hex})
        twin.handle["folder"] = str(folder_of(ledger).with_name(twin.stage_id))
        (submission,) = twin.submissions
        submission.token = secrets.token_hex(8)
        (folder_of(twin) / layout.ends_dir(submission.token)).mkdir(parents=True)
        shutil.copy(folder_of(ledger) / layout.MARKER, folder_of(twin))
        words = ["--parsable", "--partition=down", f"--job-name=clone-{submission.label}", "--wrap=true"]
        submission.native_id = cluster.run("sbatch", *words).strip()
        return twin

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(clone, range(count)))


def complete_as_replicas(cluster, ledger):
    """Let the real wrapper run a queued stage's first job, and give every job links to what that left.

    The jobs are then cancelled, and until the returned fault is lifted squeue calls that COMPLETED.
    """
    root, first = folder_of(ledger), ledger.submissions[0]
    identity = {"SLURM_ARRAY_JOB_ID": first.native_id, "SLURM_ARRAY_TASK_ID": "1", "HOME": str(root)}
    subprocess.run(["bash", root / layout.launcher(first.token)], env={**cluster.env, **identity}, check=True)
    record = root / layout.record(first.token, 1)
    job = (root / layout.work_dir(0)).parent
    for submission in ledger.submissions:
        for slot, element in submission.elements().items():
            if slot:
                (root / layout.work_dir(slot)).parent.symlink_to(job.name)
                (root / layout.record(submission.token, element)).hardlink_to(record)
    fault = cluster.faults.rewrite("squeue", "s/CANCELLED/COMPLETED/", times=None)
    cluster.run("scancel", *(submission.native_id for submission in ledger.submissions))
    return fault


def trigger_for(ledger):
    return SlurmTrigger(ledger=ledger.dump(), cancel_on_kill=True)


async def first_event(trigger):
    async for event in trigger.run():
        return event.payload
    raise AssertionError("The trigger ended without an event")


async def start_all(triggers):
    """As a triggerer does, with a turn of the loop after each."""
    tasks = []
    for trigger in triggers:
        tasks.append(asyncio.create_task(first_event(trigger)))
        await asyncio.sleep(0)
    return tasks
