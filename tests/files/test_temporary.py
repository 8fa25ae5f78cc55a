"""Outputs that are only for later jobs."""

from pathlib import Path

import pytest

from airflow_hpc_provider.exceptions import InvalidStage
from tests.files.trees import write
from tests.rigs.waiting import wait_for


def temporary(path):
    return {"path": path, "temporary": True}


def left(folder, name="*.sam"):
    return sorted(path.read_text() for path in Path(folder).rglob(name) if path.is_file())


@pytest.mark.parametrize("mode", ["copy", "link"])
def test_they_go_with_their_copies_once_their_takers_have_completed(run, tmp_path, mode):
    def maker(text):
        return {
            "command": f"mkdir d; echo {text} | tee a.sam d/b.sam > log",
            "outputs": [*map(temporary, ["*.sam", "d"]), "log"],
        }

    def taker(parent, command):
        inputs = [
            {"job": parent, "source": "*.sam", "path": "in", "mode": mode},
            {"job": parent, "source": "d", "mode": mode},
        ]
        return {"command": f"cat in/a.sam d/b.sam; {command}", "inputs": inputs}

    jobs = run(
        p=maker("gone"),
        c=taker("p", "true"),
        q=maker("kept"),
        bad=taker("q", "echo '{' > $HPC_OBJECTIVES"),
    )

    assert (jobs["c"].stdout, jobs["p"].outputs, [*jobs["p"].files]) == ("gone\ngone\n", {"log": "gone\n"}, ["log"])
    assert set(left(tmp_path / "w")) == {"kept\n"}
    assert sorted(path.name for path in Path(jobs["p"].work_dir).iterdir()) == ["log"]


def test_only_what_the_job_wrote_goes_from_a_working_dir(run, tmp_path):
    folder = tmp_path / "mine"
    write(folder, {"users.sam": "the user's"})
    here = {"working_dir": str(folder)}

    jobs = run(
        p={"command": "for f in a b c; do echo made > $f.sam; done", "outputs": [temporary("*.sam"), "c.sam"], **here},
        c={"command": "echo rewritten > b.sam", "inputs": {"job": "p", "source": "a.sam"}, **here},
    )

    assert {job.status for job in jobs.values()} == {"completed"}
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "users.sam": "the user's",
        "b.sam": "rewritten\n",
        "c.sam": "made\n",
    }
    assert not left(tmp_path / "w", "a.sam")


def test_they_go_while_the_stage_runs_and_later_jobs_are_refused_them(hook, policy, tmp_path):
    taker = {"command": f"cat a.sam > {tmp_path}/seen", "inputs": {"job": "p", "source": "a.sam"}}
    maker = {"name": "p", "command": "echo 1 > a.sam", "outputs": temporary("a.sam")}
    stage_id = hook.submit_stage("s", [maker, taker, {"command": "sleep 100"}], policy)

    wait_for(lambda: hook.check_stage_status(stage_id).completed_jobs == 2 and not left(tmp_path / "w"))
    with pytest.raises(InvalidStage, match="is temporary"):
        hook.add_jobs(stage_id, [taker])
    assert ((tmp_path / "seen").read_text(), hook.cancel_stage(stage_id)) == ("1\n", True)


def test_they_stay_while_propose_may_add_a_taker(hook, policy, tmp_path):
    def propose(progress):
        if not progress.params:
            return [{"name": "p", "command": "echo 1 > a.sam", "outputs": temporary("a.sam")}]
        wanted = not progress.live and len(progress.ended) < 3
        return [{"command": "cat a.sam", "inputs": {"job": "p", "source": "a.sam"}}] * wanted

    for _ in range(2):
        result = hook.run_stage("s", propose=propose, policy=policy, reuse_completed="any_run")
        assert ([job.stdout for job in result.job_statuses], left(tmp_path / "w")) == (["", "1\n", "1\n"], [])


@pytest.mark.parametrize("retry", [False, True], ids=["next run", "retry"])
def test_their_maker_runs_again_only_for_a_job_that_must(again, trace, retry):
    def jobs(sort, count):
        return [
            {"name": "align", "command": f"{trace.count}; seq 3 > a.sam", "outputs": temporary("a.sam")},
            {
                "name": "sort",
                "command": f"{trace.count}; sort {sort} a.sam > a.bam",
                "inputs": {"job": "align", "source": "a.sam"},
            },
            {
                "name": "count",
                "command": f"{trace.count}; head -n {count} a.bam",
                "inputs": {"job": "sort", "source": "a.bam"},
            },
        ]

    assert again(jobs("", 1))["count"]["stdout"] == "1\n"
    assert again(jobs("", 2), retry)["count"]["stdout"] == "1\n2\n"
    assert again(jobs("", 2), retry)["count"]["stdout"] == "1\n2\n"
    assert again(jobs("-r", 2), retry)["count"]["stdout"] == "3\n2\n"
    assert trace.runs() == [*["align"] * 2, *["count"] * 3, *["sort"] * 2]


def test_one_that_is_also_to_be_kept_is_refused(hook):
    with pytest.raises(InvalidStage, match="remove download_to, or temporary"):
        hook.submit_stage("s", [{"command": "true", "outputs": temporary("a") | {"download_to": "here"}}])
