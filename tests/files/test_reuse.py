"""Reuse is never stale."""

import shutil
from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import StageTimeout
from airflow_hpc_provider.operators.local import LocalOperator
from tests.files.trees import write
from tests.ui.scene import Lines


def test_another_image_is_another_job(again, tmp_path, trace):
    # Which file the runtime is given is all that matters here.
    write(
        tmp_path,
        {"bin/apptainer": '#!/bin/bash\nfor a; do [[ $a != *.sif ]] || cat "$a"; done\n', "v1.sif": "1", "v2.sif": "2"},
    )
    (tmp_path / "bin/apptainer").chmod(0o755)

    def answer(image):
        setup = [trace.count, f"PATH={tmp_path}/bin:$PATH"]
        return again([{"name": "a", "command": "true", "setup": setup, "resources": {"image": str(tmp_path / image)}}])[
            "a"
        ]["stdout"]

    assert [answer("v1.sif"), answer("v1.sif"), answer("v2.sif")] == ["1", "1", "2"]
    write(tmp_path, {"v2.sif": "3"})
    assert (answer("v2.sif"), len(trace.runs())) == ("3", 3)


@pytest.mark.parametrize("retry", [False, True], ids=["next run", "retry"])
@pytest.mark.parametrize("loss", ["file", "folder", "none"])
def test_a_parent_runs_again_if_its_child_needs_files_that_are_purged(again, trace, retry, loss):
    def jobs(version):
        return [
            {"name": "p", "command": f"{trace.count}; mkdir d; echo 1 > d/a; echo 2 > d/b"},
            {"name": "c", "command": f"cat d/* | xargs # {version}", "inputs": {"job": "p", "source": "d"}},
        ]

    folder = Path(again(jobs(1))["p"]["work_dir"])
    {"file": (folder / "d/b").unlink, "folder": lambda: shutil.rmtree(folder.parent), "none": dict}[loss]()

    assert again(jobs(2), retry)["c"]["stdout"] == "1 2\n"
    assert trace.runs() == ["p"] * (1 if loss == "none" else 2)


def test_a_retry_runs_a_reused_parent_whose_files_have_gone_since(again, trace):
    parent = {"name": "p", "command": f"{trace.count}; echo 1 > a"}
    child = {"name": "c", "command": f"test -e {trace.here}/go; cat a", "inputs": {"job": "p", "source": "a"}}
    folder = Path(again([parent])["p"]["work_dir"])
    assert again([parent, child])["c"]["reason"] == "exit_code"
    (folder / "a").unlink()
    trace.go()

    assert (again([parent, child], retry=True)["c"]["stdout"], trace.runs()) == ("1\n", ["p", "p"])


def test_the_next_try_sends_an_upload_again_that_a_job_has_damaged(again, tmp_path, trace):
    with (tmp_path / "ref").open("wb") as file:
        file.truncate(17 * 2**20)
    command = f"[ -e {trace.here}/go ] || {{ chmod u+w ref; echo > ref; }}; wc -c < ref"
    jobs = [{"name": "a", "command": command, "inputs": {"source": str(tmp_path / "ref"), "mode": "link"}}]
    assert again(jobs)["a"]["reason"] == "changed_input"
    trace.go()

    assert again(jobs, retry=True)["a"]["stdout"] == f"{17 * 2**20}\n"


def test_any_task_takes_from_other_tasks_and_from_hooks(again, hook, policy, trace):
    def job(name):
        return {"name": name, "command": f"{trace.count}; echo {name} > out", "outputs": "out"}

    again([job("a")], task="first")
    hook.run_stage("s", [job("b")], policy, reuse_completed="any_run")
    hook.run_stage("s", [job("b")], policy, reuse_completed="any_run")
    again([job("a")], task="second")
    taken = again([job("a"), job("b")], task="third", reuse="any_task")
    stage_id = hook.submit_stage("other", [job("a")], policy, reuse_completed="any_task")
    hook.add_jobs(stage_id, [{"name": "c", "command": "cat out", "inputs": {"job": "a", "source": "out"}}])

    assert [each["outputs"] for each in taken.values()] == [{"out": "a\n"}, {"out": "b\n"}]
    assert [each.stdout for each in hook.as_completed(stage_id, timeout=60)] == ["", "a\n"]
    assert trace.runs() == ["a", "a", "b"]


def test_a_hook_that_times_out_leaves_its_completed_jobs_to_the_next_run(hook, policy, trace):
    done = {"name": "done", "command": trace.count}

    with pytest.raises(StageTimeout):
        hook.run_stage("s", [done, {"command": "sleep 100"}], policy, timeout=4, reuse_completed="any_run")

    assert hook.run_stage("s", [done], policy, reuse_completed="any_run").success
    assert trace.runs() == ["done"]


@pytest.mark.parametrize("reuse", ["any_run", True])
def test_the_log_says_why_a_job_was_not_reused(again, monkeypatch, reuse):
    monkeypatch.setattr(LocalOperator, "log", Lines())

    def jobs(version):
        return [
            {"name": "same", "command": "true"},
            {"name": "tuned", "command": "true", "params": {"x": version}, "env": {"V": version}},
            {"name": "child", "command": "true", "after": "tuned"},
            {"name": "failing", "command": "false"},
        ]

    again(jobs(1), reuse=reuse)
    LocalOperator.log.take()
    again(jobs(2), retry=reuse is True, reuse=reuse)

    assert [line for line in LocalOperator.log.take() if line.startswith("Not reusing")] == [
        "Not reusing 'tuned': there is a change in its params and env.",
        "Not reusing 'child': a job before it runs.",
        "Not reusing 'failing': no earlier job of that name has completed.",
    ]
