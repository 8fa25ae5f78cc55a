"""This provider: its hook, and its triggers in an event loop like a triggerer's."""

import asyncio
import json
import os
import re
import secrets
import time
from pathlib import Path

from airflow.sdk.bases.xcom import BaseXCom

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._airflow.display.observer import TaskObserver
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.store import FolderStore, save_ledger
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.engine.watch.trigger_event import take_event
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks import called
from benchmarks.event_loop import measure, stalls
from tests.scale import stages

# Shared by the processes that one cluster's measurements start.
_LEDGERS = Path.cwd().parent / "ledgers"


def submit(site, count):
    return _queue(site, count).dump()


def complete(site, count):
    jobs = [{"command": f'echo {number} >"$HPC_OBJECTIVES"'} for number in range(count)]
    result = _hook(site).run_stage("bench", jobs)
    return [job.objectives for job in result.job_statuses]


def packed(site, command, count, cpus):
    """Returns how many files and folders are left."""
    hook, policy = _hook(site), {"pack": {"cpus": cpus}}
    result = hook.run_stage("bench", [{"command": command}] * count, policy)
    if not result.success:
        raise RuntimeError(result.error_message)
    return len(list(Path(result.results_location).parents[1].rglob("*")))


def calls(site, name, count, cpus, python):
    jobs = [{"function": getattr(called, name), "params": {"n": n}, "python": python} for n in range(count)]
    result = _hook(site).run_stage("bench", jobs, {"pack": {"cpus": cpus}})
    if [job.objectives for job in result.job_statuses] != list(range(count)):
        raise RuntimeError(result.error_message)


def submit_large(site, count):
    def jobs():
        return ({"name": f"t{n}", "command": f'echo {n} | tee "$HPC_OBJECTIVES"'} for n in range(count))

    hook, policy = _hook(site), {"pack": {"cpus": 32, "queue": "down"}}
    return stages.ledger_of(hook, hook.submit_stage("bench", jobs_from=jobs, policy=policy)).dump()


def watch(site, model_id, ledgers, age, seconds):
    conn_id = _hook(site).conn_id
    ledgers = [_aged(Ledger.load({**ledger, "conn_id": conn_id}), age) for ledger in ledgers]
    _publish_as_workers(ledgers, model_id)
    return asyncio.run(measure(list(map(stages.trigger_for, ledgers)), seconds))


def notice(cases):
    """Seconds from a job's end to its trigger's event, for each site, age of the stage and running time.

    Each stage has a watcher to itself, so that none gains from another's looks.
    """

    async def one(turn, site, age, seconds):
        # One after another, or sshd would turn some of the logins away.
        await asyncio.sleep(turn / 2)
        hook, clock = _hook(site, watcher=secrets.token_hex(4)), Path.cwd() / secrets.token_hex(8)
        job = {"command": f"sleep {seconds}; date +%s.%N >{clock}"}
        stage_id = await asyncio.to_thread(hook.submit_stage, "bench", [job])
        await stages.first_event(stages.trigger_for(_aged(stages.ledger_of(hook, stage_id), age)))
        return time.time() - float(clock.read_text())

    async def every():
        return await asyncio.gather(*(one(turn, *case) for turn, case in enumerate(cases)))

    return asyncio.run(every())


def see_end(ledger, site=None):
    """Returns the longest stall of the loop, while a trigger finds that a whole stage has ended."""
    _connect(ledger, site)
    ledger = _aged(Ledger.load(ledger), 3600)
    _publish_as_workers([ledger], ledger.stage_id)

    async def run():
        with stalls() as lengths:
            event = await stages.first_event(stages.trigger_for(ledger))
            await asyncio.sleep(0.05)
        take_event(ledger, event)
        return max(lengths)

    longest = asyncio.run(run())
    save_ledger(FolderStore(_LEDGERS / ledger.stage_id), ledger)
    return longest


def collect(ledger, site=None):
    _connect(ledger, site)
    result = SlurmHook(ledger["conn_id"], _LEDGERS).get_stage_results(ledger["stage_id"])
    return (
        result.counts["completed"] if result.counts else sum(job.status == "completed" for job in result.job_statuses)
    )


def peak_megabytes():
    # Not getrusage, whose figure starts from the parent's.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _queue(site, count):
    hook = _hook(site, job_defaults={"resources": {"queue": "down"}})
    return stages.ledger_of(hook, hook.submit_stage("bench", stages.waiting_jobs(count)))


def _hook(site, **extras):
    conn_id = f"bench_{secrets.token_hex(4)}"
    os.environ[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps({**site, "extra": {**site["extra"], **extras}})
    return SlurmHook(conn_id, _LEDGERS)


def _connect(ledger, site):
    """For a stage that another process has submitted."""
    if site:
        os.environ[f"AIRFLOW_CONN_{ledger['conn_id'].upper()}"] = json.dumps(site)


def _aged(ledger, age):
    ledger.current.worked_at -= age
    for submission in ledger.submissions:
        submission.submitted_at = time.time() - age
    return ledger


def _publish_as_workers(ledgers, manifest_of):
    """Leave in XCom what a trigger expects to find. There is no Airflow here, so XCom is a dict."""
    values = {}
    BaseXCom.set = lambda value, **where: values.update({frozenset(where.items()): value})
    BaseXCom.get_one = lambda **where: values.get(frozenset(where.items()))
    hook = SlurmHook(ledgers[0].conn_id, _LEDGERS)
    for index, ledger in enumerate(ledgers):
        ledger.origin = {"dag_id": "bench", "run_id": "run", "task_id": "stage", "map_index": index}
        stage = Stage(
            Tracker(hook._watcher, ledger, hook.log), FolderStore(_LEDGERS / manifest_of), storage_at(_LEDGERS)
        )
        portal.run(stage.logs.load())
        TaskObserver(ledger, hook.log).waiting(stage)
    if len(values) < len(ledgers):
        raise RuntimeError("The stages were not published")
