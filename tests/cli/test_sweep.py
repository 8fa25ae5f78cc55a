"""`airflow hpc jobs` and `sweep`, as commands, on a real Airflow and a real Slurm."""

import json
import secrets
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider._airflow.compat.encryption import get_fernet
from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._airflow.state_store import TaskStore
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

IMPORTS = """
        from datetime import timedelta
        from airflow.sdk import DAG
        from airflow_hpc_provider.operators.local import LocalOperator
        from airflow_hpc_provider.operators.slurm import SlurmOperator
"""


@pytest.fixture
def no_triggerer(airflow):
    """Airflow then ends a deferred task without running any of our code."""
    for triggerer in list(airflow.triggerers):
        triggerer.stop()
    yield
    airflow.reset_triggerers()


def hpc(airflow, *arguments, code=0):
    done = airflow.cli("hpc", *arguments, "--output", "json", check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout)


def edit_ledger(airflow, run, task_id, **changes):
    class Accessor:
        def set(self, key, value, retention):
            airflow.api("PUT", f"{run.path}/taskInstances/{task_id}/state-store/{key}", {"value": value})

    TaskStore(Accessor(), get_fernet).write(
        "ledger", json.dumps(airflow.state_store(run, task_id)["hpc.ledger"] | changes)
    )


def stages_in_queue(slurm):
    return sorted(job.name.partition("-hpc-")[0] for job in slurm.live_jobs())


def test_sweep_cancels_the_jobs_of_ended_tasks_and_no_others(airflow, slurm, no_triggerer, make_hook, tmp_path):
    work = tmp_path / "work"
    connection = {**slurm.connection(work_dir=str(work), **QUICK), "conn_type": "ssh"}
    airflow.add_connection("orphanage", connection)
    airflow.write_dag(
        "orphans.py",
        f"""{IMPORTS}
        with DAG("orphans", default_args={{"conn_id": "orphanage"}}):
            SlurmOperator.partial(task_id="orphan").expand(jobs=[[{{"command": "sleep 600"}}] * 3])
            for name in ("alive", "cleared", "newer", "lost"):
                SlurmOperator(task_id=name, command="sleep 600")
            SlurmOperator(task_id="retrying", command="sleep 600", retries=1, retry_delay=timedelta(hours=1))
            LocalOperator(task_id="local", command="echo $$ >{tmp_path}/pid; sleep 600")
        with DAG("orphans_deleted"):
            SlurmOperator(task_id="deleted", conn_id="orphanage", command="sleep 600")
        """,
    )
    holds = {name: slurm.faults.hang("sbatch", run_first=True, matching=f"={name}-") for name in ("lost", "retrying")}
    run, doomed = airflow.trigger("orphans"), airflow.trigger("orphans_deleted")
    wait_for(lambda: all(hold.ran for hold in holds.values()), 400, lambda: airflow.log(run, "lost"))
    for name in holds:
        airflow.kill_worker(run, name)
    airflow.wait_for_task(run, "lost", "failed")
    airflow.wait_for_task(run, "retrying", "up_for_retry")
    airflow.wait_for_task(run, "orphan", "deferred", map_index=0)
    for name in ("alive", "cleared", "newer", "local"):
        airflow.wait_for_task(run, name, "deferred")
    airflow.wait_for_task(doomed, "deleted", "deferred")
    airflow.pause("orphans", "orphans_deleted")
    airflow.mark(run, "orphan", "failed", map_index=0)
    airflow.mark(run, "newer", "failed")
    airflow.mark(run, "local", "success")
    airflow.clear(run, "cleared")
    edit_ledger(airflow, run, "newer", version=99)
    edit_ledger(airflow, run, "lost", origin={"large enough for chunks": secrets.token_hex(60_000)})
    airflow.mark_run(doomed, "failed")
    airflow.api("DELETE", doomed.path)

    # A stage of another Airflow that has the same DAGs and account, and a job that was submitted by hand.
    make_hook(SlurmHook, connection).submit_stage("foreign", [{"command": "sleep 600"}])
    [theirs], [ours] = work.glob("foreign-*/origin.json"), work.glob("deleted-*/origin.json")
    own_fields = {key: json.loads(theirs.read_text())[key] for key in ("stage_id", "stage_name")}
    theirs.write_text(json.dumps(json.loads(ours.read_text()) | own_fields | {"dag_version": str(uuid.uuid4())}))
    slurm.run("sbatch", "--job-name=by_hand-hpc-0123456789abcdef", "--wrap=sleep 600")
    before = stages_in_queue(slurm)
    asked = len(slurm.faults.calls())

    jobs = hpc(airflow, "jobs", "orphanage")["jobs"]

    assert {job["task_id"]: (job["task_state"], job["orphaned"], sum(job["counts"].values())) for job in jobs} == {
        "alive": ("deferred", False, 1),
        "cleared": ("none", False, 1),
        "retrying": ("up_for_retry", False, 1),
        "orphan": ("failed", True, 3),
        "lost": ("failed", True, 1),
        "deleted": ("deleted", True, 1),
    }
    in_queue = {job.id.partition("_")[0]: job.name for job in slurm.live_jobs()}
    assert all(in_queue[job["native_id"]].startswith(job["task_id"]) for job in jobs)
    assert [call.command for call in slurm.faults.calls()[asked:]] == ["squeue"]

    listing = airflow.cli("hpc", "sweep", "orphanage", "--older-than", "0").stdout

    for shown in ("orphans.orphan[0]", "orphans.lost", str(ours.parent), "format 99", "Nothing was changed"):
        assert shown in listing
    assert "orphans.alive" not in listing
    assert stages_in_queue(slurm) == before
    assert ours.exists()

    folders = set(work.glob("*"))
    report = hpc(airflow, "sweep", "orphanage", "--older-than", "0", "--yes")

    assert {job["task_id"]: job["action"] for job in report["jobs"]} == dict.fromkeys(
        ["orphan", "lost", "deleted"], "cancelled"
    )
    assert stages_in_queue(slurm) == ["alive", "by_hand", "cleared", "foreign", "newer", "retrying"]
    # The other ended tasks' run goes on, and its later tasks may read their folders.
    assert folders - set(work.glob("*")) == {ours.parent}
    assert {"what": str(theirs.parent), "why": "nothing shows that this Airflow made it"} in report["left_alone"]
    assert airflow.api("GET", "/eventLogs", event="cli_hpc_sweep")["total_entries"]

    process = Path("/proc", (tmp_path / "pid").read_text().strip())
    assert process.exists()
    report = hpc(airflow, "sweep", "orphanage", "--scheduler", "local", "--yes")

    assert [(job["task_id"], job["action"]) for job in report["jobs"]] == [("local", "cancelled")]
    wait_for(lambda: not process.exists())

    # A cancel that fails is an error, and the folder of a job that still runs stays.
    airflow.mark_run(run, "failed")
    outage = slurm.faults.fail("squeue", after=1, times=None)
    report = hpc(airflow, "sweep", "orphanage", "--older-than", "0", "--yes", code=1)
    outage.lift()

    assert {job["action"] for job in report["jobs"]} == {"failed"}
    assert {each["task_id"]: each["action"] for each in report["folders"]} == {
        **dict.fromkeys(["alive", "cleared", "retrying"], "skipped"),
        **dict.fromkeys(["orphan", "lost"], "removed"),
    }


def test_sweep_removes_old_folders_and_a_swept_task_can_run_again(airflow, slurm, no_triggerer, tmp_path):
    work, runs = tmp_path / "work", tmp_path / "runs"
    airflow.add_connection("attic", slurm.connection(work_dir=str(work), **QUICK))
    airflow.write_dag(
        "attic.py",
        f"""{IMPORTS}
        with DAG("attic", default_args={{"conn_id": "attic", "deferrable": False}}):
            SlurmOperator(task_id="reused", command="echo reused >>{runs}", reuse_completed=True)
            SlurmOperator(task_id="twice", command="true")
            SlurmOperator(task_id="revived", command="true")
            SlurmOperator(task_id="orphan", command="sleep 600", deferrable=True, reuse_completed=True)
        """,
    )
    run = airflow.trigger("attic")
    airflow.wait_for_task(run, "twice", "success")
    airflow.clear(run, "twice")
    airflow.wait_for_task(run, "twice", "success", try_number=2)
    airflow.wait_for_task(run, "orphan", "deferred")
    airflow.mark(run, "orphan", "failed")
    airflow.wait_for_run(run)
    airflow.pause("attic")
    [reused], [revived] = work.glob("reused-*"), work.glob("revived-*")
    copy = shutil.copytree(reused, work / f"keep-{reused.name}", symlinks=True)
    newer = shutil.copytree(reused, work / "newer", symlinks=True)
    (newer / "format-1").rename(newer / "format-2")
    (work / "notes").mkdir()

    assert hpc(airflow, "sweep", "attic")["folders"] == []

    # The task is cleared after the sweep has chosen its folder.
    with ThreadPoolExecutor() as pool, slurm.faults.hang("scancel") as held:
        sweeping = pool.submit(hpc, airflow, "sweep", "attic", "--older-than", "0", "--yes")
        wait_for(lambda: held.fired or sweeping.done())
        airflow.clear(run, "revived", reset_dag_runs=False)
    report = sweeping.result()

    assert sorted((each["task_id"], each["action"]) for each in report["folders"]) == [
        ("orphan", "removed"),
        ("reused", "removed"),
        ("revived", "skipped"),
        ("twice", "removed"),
        ("twice", "removed"),
    ]
    assert set(work.iterdir()) == {revived, copy, newer, work / "notes"}
    assert not slurm.live_jobs()

    airflow.clear(run, "reused")
    airflow.clear(run, "orphan")
    airflow.api("PATCH", "/dags/attic", {"is_paused": False})
    airflow.wait_for_task(run, "reused", "success", try_number=2)
    airflow.wait_for_task(run, "orphan", "deferred", try_number=2)
    airflow.wait_for_task(run, "revived", "success", try_number=2)

    assert runs.read_text().split() == ["reused", "reused"]
    wait_for(lambda: stages_in_queue(slurm) == ["orphan"], message=lambda: slurm.live_jobs())
    airflow.mark(run, "orphan", "failed")


def test_jobs_and_sweep_know_a_mapped_task_by_its_index(airflow, slurm, no_triggerer):
    airflow.add_connection("indexed", slurm.connection(**QUICK))
    airflow.write_dag(
        "indexed.py",
        f"""{IMPORTS}
        with DAG("indexed"):
            SlurmOperator.partial(task_id="each", conn_id="indexed").expand(command=["sleep 600", "sleep 601"])
        """,
    )
    run = airflow.trigger("indexed")
    for index in (0, 1):
        airflow.wait_for_task(run, "each", "deferred", map_index=index)
    airflow.mark(run, "each", "failed", map_index=1)

    assert [(job["map_index"], job["action"]) for job in hpc(airflow, "sweep", "indexed", "--yes")["jobs"]] == [
        (1, "cancelled")
    ]
    assert [(job["map_index"], job["task_state"]) for job in hpc(airflow, "jobs", "indexed")["jobs"]] == [
        (0, "deferred")
    ]
    airflow.mark_run(run, "failed")


@pytest.mark.skipif(not SINCE_3_4, reason="Loops came with Airflow 3.4")
def test_each_pass_of_a_loop_runs_its_own_job_and_sweep_spares_the_live_one(airflow, slurm, tmp_path):
    airflow.add_connection("looped", slurm.connection(work_dir=str(tmp_path / "work"), **QUICK))
    command = f"cd {tmp_path}; echo >>runs; until [ $(wc -l <runs) != 2 -o -e go ]; do sleep 0.2; done"
    airflow.write_dag(
        "looped.py",
        f"""{IMPORTS}
        from airflow.sdk import task_group

        @task_group
        def body():
            SlurmOperator(task_id="step", conn_id="looped", command={command!r})

        with DAG("looped"):
            body.loop(max_iterations=3)
        """,
    )
    run = airflow.trigger("looped")

    def trigger_shows_second_pass():
        path = f"{run.path}/taskInstances/body.step/xcomEntries"
        for entry in airflow.api("GET", path, xcom_key="stage_status")["xcom_entries"]:
            if entry["region_index"] == 2:
                place = {key: entry[key] for key in ("region_id", "region_index")}
                return (
                    airflow.api("GET", f"{path}/stage_status", stringify=False, **place)["value"]["status"] == "running"
                )
        return False

    wait_for(trigger_shows_second_pass, 240, lambda: airflow.failures(run), interval=1)

    assert hpc(airflow, "sweep", "looped", "--older-than", "0", "--yes")["jobs"] == []
    [job] = hpc(airflow, "jobs", "looped")["jobs"]
    assert (job["task_id"], job["map_index"], job["orphaned"]) == ("body.step", -1, False)

    (tmp_path / "go").touch()
    assert airflow.wait_for_run(run) == "success"
    assert (tmp_path / "runs").read_text() == "\n\n\n"
    assert len(hpc(airflow, "sweep", "looped", "--older-than", "0")["folders"]) == 3
