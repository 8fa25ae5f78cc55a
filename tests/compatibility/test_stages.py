"""What 1.0 stored for a large stage, reused results, an image and a hook keeps its values, and runs nothing twice."""

import os
from pathlib import Path

import pytest
from airflow.sdk.exceptions import TaskDeferred

from tests.compatibility import stages
from tests.compatibility.task import POLICY, StateStore, context, first_event
from tests.rigs import apptainer

STARTS = ["trigger", "event", "next_try"]
SQUARES = [(f"x{x}", x * x, f"said {x}\n", {"out.txt": f"said {x}\n"}, 1 + (x == 7)) for x in range(stages.LARGE)]


@pytest.fixture
def site(tmp_path, monkeypatch):
    stages.enter(tmp_path / "site", monkeypatch)
    return tmp_path / "site"


def resume(operator, stored, start, run_id="run"):
    store = StateStore(stored["state_store"])
    if start == "next_try":
        return operator.execute(stages.context_in(run_id, operator, store, try_number=2))
    event = stored["event"] if start == "event" else first_event(stored["trigger"])
    return operator.execute_complete(stages.context_in(run_id, operator, store), event)


def squares_at(site, location):
    jobs = stages.hook_at(site).iter_results(location)
    return [(job.name, job.objectives, job.stdout, job.outputs, job.attempts) for job in jobs]


@pytest.mark.parametrize("start", STARTS)
def test_large_stage_repeats_only_its_failed_job(site, start):
    stored = stages.put_back(site, "large")
    before = stages.runs(site)

    result = resume(stages.large(deferrable=False), stored, start)

    assert result["counts"] == {"completed": stages.LARGE}
    assert squares_at(site, result["results_location"]) == SQUARES
    assert stages.runs(site) == sorted([*before, "x7"])


def assert_reused(site, result):
    alone, parent, child = result["job_statuses"]
    assert (alone["objectives"], alone["outputs"], alone["stdout"]) == (1, {"out.json": [2]}, "said\n")
    assert Path(parent["work_dir"], "half").read_text() == "21\n"
    assert (child["status"], child["objectives"]) == ("completed", 42)
    assert [name for name in stages.runs(site) if name != "child"] == ["alone", "parent"]


@pytest.mark.parametrize("start", STARTS)
def test_stage_keeps_the_results_that_it_reused(site, start):
    stored = stages.put_back(site, "reused")

    assert_reused(site, resume(stages.reusing(with_child=True, deferrable=False), stored, start, "second"))
    assert stages.runs(site).count("child") == 2


def test_new_run_reuses_a_stored_run(site):
    stages.put_back(site, "reused")
    operator = stages.reusing(with_child=True, deferrable=False)

    assert_reused(site, operator.execute(stages.context_in("third", operator, StateStore())))


def test_retry_neither_cancels_nor_repeats_jobs_with_an_image(site, slurm, monkeypatch):
    stages.enter(site, monkeypatch, slurm)
    stored = stages.put_back(site, "image")
    apptainer.tiny_image(site)
    store = StateStore(stored["state_store"])
    # The stored launcher goes back in the queue, under the id that this Slurm gives it.
    live = store["hpc.ledger"]["submissions"][-1]
    *options, launcher = stored["sbatch"]
    options += ["--partition=batch", "--hold", f"--export=ALL,PATH={apptainer.BIN}:{os.defpath}"]
    live["native_id"] = slurm.run("sbatch", *options, launcher).split()[-1]
    owner = next(site.glob(f"work/*/tokens/{live['token']}")) / "owner"
    owner.unlink()
    owner.symlink_to(live["native_id"])

    for try_number in (2, 3):
        operator = stages.contained(site)
        with pytest.raises(TaskDeferred):
            operator.execute(context(operator, store, try_number))
        assert [job[:2] for job in slurm.live_jobs()] == [(live["native_id"], "PENDING")]
    slurm.run("scontrol", "release", live["native_id"])
    operator = stages.contained(site, deferrable=False)
    result = operator.execute(context(operator, store, try_number=4))

    assert [(job["objectives"], job["stdout"], job["attempts"]) for job in result["job_statuses"]] == [
        (1, "/in-container\n", 1),
        (2, "/in-container\n", 1),
    ]
    assert not slurm.faults.calls("scancel") + slurm.faults.calls("sbatch")


def within(old, new):
    """A later release may add keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(within, old, new))
    return old == new


def test_ended_hook_stages_give_the_same_results(site):
    stored, hook = stages.put_back(site, "hooks"), stages.hook_at(site)
    ids, before = stored["ids"], stages.runs(site)

    listed = {each.stage_id: each.status for each in hook.list_stages()}
    results = {name: hook.get_stage_results(each) for name, each in ids.items()}

    assert listed == {each: "failed" if name == "failed" else "completed" for name, each in ids.items()}
    for name in ("failed", "downloaded", "grown"):
        assert within(stored["results"][name], results[name].model_dump()), results[name]
        arrived = {job.name: (job.status, job.objectives, job.outputs) for job in hook.as_completed(ids[name])}
        assert arrived == {job.name: (job.status, job.objectives, job.outputs) for job in results[name].job_statuses}
    done, broken = results["failed"].job_statuses
    assert (done.objectives, done.outputs, broken.return_code, broken.stderr) == (1, {"out.txt": "said\n"}, 3, "why\n")
    assert (site / "downloads/done/out.txt").read_text() == "said\n"
    assert squares_at(site, results["large"].results_location) == SQUARES
    assert stages.runs(site) == before


def test_ended_hook_stage_takes_a_child_of_its_job(site):
    stage_id, hook = stages.put_back(site, "hooks")["ids"]["grown"], stages.hook_at(site)

    hook.add_jobs(
        stage_id, [{"name": "late", "command": "cat out.txt", "inputs": {"job": "done", "source": "out.txt"}}]
    )

    assert {job.name: job.stdout for job in hook.as_completed(stage_id)} == dict.fromkeys(
        ["done", "added", "late"], "said\n"
    )


def test_hook_stage_delivers_again_where_a_stored_one_did(site):
    stages.put_back(site, "hooks")
    outputs = [{"path": "out.txt", "download_to": str(site / "downloads")}]
    job = {"name": "done", "command": "echo again > out.txt", "outputs": outputs}

    assert stages.hook_at(site).run_stage("downloaded", [job], POLICY).success
    assert (site / "downloads/done/out.txt").read_text() == "again\n"
