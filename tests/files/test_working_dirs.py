"""Jobs in one folder do not clash."""

import os
import signal
import time
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.sources import dependencies, working_dirs
from airflow_hpc_provider._core.sources.freeze import Cluster, freeze
from airflow_hpc_provider._core.staging.storage import Storage
from airflow_hpc_provider.exceptions import InvalidStage
from tests.contract.suite import finish
from tests.files.trees import read, said, write
from tests.rigs.waiting import wait_for


def text(content, path="in.txt"):
    return {"inputs": {"text": content, "path": path}}


def arrange(*jobs):
    specs = job_specs([{"name": f"j{at}", "command": "true", "working_dir": "d", **job} for at, job in enumerate(jobs)])
    frozen = freeze(specs, Storage(Path(), None), Cluster(), lambda _: None, single=False)
    dependencies.check_and_digest(frozen, {})
    working_dirs.arrange(frozen, in_turn=False)


CLASHES = [
    (text("1"), text("2"), "each has another input at 'in.txt'"),
    ({"outputs": "out.json"}, {"outputs": "out.json"}, "both have the output 'out.json'"),
    ({"outputs": "*.out"}, {"outputs": "*.out"}, r"both have the output '\*.out'"),
    ({"outputs": "*.out"}, {"outputs": "b.out"}, "overlap"),
    ({"outputs": "a*"}, {"outputs": "*.txt"}, "overlap"),
    ({"outputs": "res"}, {"outputs": "res/b"}, "overlap"),
    ({"outputs": "run_*"}, {"outputs": "run_1/b"}, "overlap"),
    ({"outputs": "."}, {"outputs": "b"}, "overlap"),
    ({"outputs": "in.txt"}, text("2"), "takes in the other's input 'in.txt'"),
    ({"outputs": "*.txt"}, text("2"), "takes in the other's input 'in.txt'"),
    ({"outputs": "in.txt", **text("1")}, text("1"), "takes in the other's input 'in.txt'"),
]
APART = [
    (text("1"), text("1")),
    (text("1", "a"), text("2", "b")),
    ({"outputs": "a_*.out"}, {"outputs": "b_*.out"}),
    ({"outputs": "*_1.out"}, {"outputs": "*_2.out"}),
    ({"outputs": "out_[12].txt"}, {"outputs": "out_3.txt"}),
    ({"outputs": "res/a"}, {"outputs": "res/ab"}),
    ({"outputs": "*.txt", **text("1")}, text("1")),
]


@pytest.mark.parametrize(("one", "other", "message"), CLASHES)
def test_jobs_that_could_clash_are_refused_unless_they_are_ordered(one, other, message):
    for pair in ((one, other), (other, one)):
        with pytest.raises(InvalidStage, match=f"'j0' and 'j1' can run together in .*{message}"):
            arrange(*pair)
    arrange(one, {"working_dir": None, "after": "j0"}, other | {"after": "j1"})
    arrange(one, other | {"working_dir": "e"})


@pytest.mark.parametrize(("one", "other"), APART)
def test_jobs_that_keep_apart_are_accepted(one, other):
    arrange(one, other)


def test_a_folder_is_known_under_other_spellings_and_from_above():
    for other in ({"working_dir": "~/d/", "outputs": "e/a"}, {"working_dir": "./d/e", "outputs": "a"}):
        with pytest.raises(InvalidStage, match="can run together"):
            arrange({"outputs": "e/a"}, other)


def test_one_job_beside_a_long_chain_is_found():
    chain = [text(str(at)) | ({"after": f"j{at - 1}"} if at else {}) for at in range(150)]
    arrange(*chain)
    with pytest.raises(InvalidStage, match="'j150'"):
        arrange(*chain, text("x") | {"after": "j70"})


def test_claims_across_stages_agree_with_the_refusals(hook, tmp_path, trace):
    pairs = [pair[:2] for pair in CLASHES] + APART
    folders = [{"working_dir": str(tmp_path / f"d{at}")} for at in range(len(pairs))]

    def optional(job):
        return job | ({"outputs": {"path": job["outputs"], "required": False}} if "outputs" in job else {})

    rules = {"pack": {"cpus": 4}, "poll_interval": 0.2}
    found = []
    for start in range(0, len(pairs), 4):
        some = list(zip(pairs, folders, strict=True))[start : start + 4]
        hold = f"{trace.count}; until [ -e {trace.here}/{start} ]; do sleep 0.05; done"
        first = hook.submit_stage("a", [{"command": hold, **optional(one), **d} for (one, _), d in some], rules)
        wait_for(lambda: len(trace.runs()) == start + len(some))  # noqa: B023
        found += hook.run_stage(
            "b", [{"command": "true", **optional(two), **d} for (_, two), d in some], rules
        ).job_statuses
        (trace.folder / str(start)).touch()
        assert finish(hook, first).success

    assert [job.status for job in found] == ["failed"] * len(CLASHES) + ["completed"] * len(APART)


@pytest.mark.parametrize("order", ["after", "max_concurrent"])
def test_ordered_jobs_each_have_their_own_input_and_output(run, tmp_path, order):
    write(tmp_path / "d", {"in.txt": "the user's"})
    command = r"cat in.txt > out; { printf '\0'; cat in.txt; } > binary"
    job = {"command": command, "outputs": ["out", "binary"], "working_dir": str(tmp_path / "d")}
    after = {"b": "a", "c": "b"} if order == "after" else {}

    jobs = run(
        {} if after else {"max_concurrent": 1}, **{x: job | text(x) | {"after": after.get(x, [])} for x in "abc"}
    )

    assert {name: job.outputs["out"] for name, job in jobs.items()} == {x: x for x in "abc"}
    assert [Path(job.outputs["binary"]["location"]).read_text() for job in jobs.values()] == ["\0a", "\0b", "\0c"]
    kept = {path: content for path, content in read(tmp_path / "d").items() if path.startswith("in.txt")}
    assert (kept["in.txt.~1~"], sorted(kept.values())) == ("the user's", ["a", "b", "c", "the user's"])


def test_a_child_takes_its_parents_file_as_it_was_whatever_came_between(run, tmp_path):
    here, taken = {"working_dir": str(tmp_path / "d")}, {"inputs": {"job": "p", "source": "v"}}
    jobs = run(
        p={"command": "echo 1 > v", "outputs": "v", **here},
        changer={"command": "echo 2 >> v; cat v | xargs", **here, **taken},
        away={"command": "cat v", "after": "changer", **taken},
        near={"command": "cat v", "after": "changer", **here, **taken},
    )
    assert said(jobs) == {"p": "", "changer": "1 2", "away": "1", "near": "1"}
    assert jobs["p"].outputs == {"v": "1\n"}


def test_an_output_that_was_too_large_to_set_aside_is_not_given_once_it_has_changed(run, tmp_path, monkeypatch):
    monkeypatch.setattr(working_dirs.links, "COPIES_UP_TO", 1)
    here = {"working_dir": str(tmp_path / "d")}
    jobs = run(
        p={"command": "echo 1 > v", "outputs": "v", **here}, other={"command": "echo 2 > v", "after": "p", **here}
    )
    assert (jobs["p"].reason, jobs["p"].outputs) == ("bad_output", {})


def test_jobs_share_an_input_that_none_changes_and_replace_yesterdays_once(run, tmp_path):
    write(tmp_path / "d", {"in.txt": "old"})
    job = {"command": "sleep 0.3; cat in.txt", "working_dir": str(tmp_path / "d"), **text("new")}
    assert said(run(**dict.fromkeys("abcd", job))) == dict.fromkeys("abcd", "new")
    assert read(tmp_path / "d") == {"in.txt": "new", "in.txt.~1~": "old"}
    assert not list((tmp_path / "w/.folders").iterdir())


@pytest.mark.parametrize("stages", [1, 2])
def test_a_shared_input_that_one_job_changes_fails_those_that_had_it(hook, policy, tmp_path, trace, stages):
    here = {"working_dir": str(tmp_path / "d"), **text("good")}
    reader = {"command": f"{trace.count}; {trace.wait}; cat in.txt", **here}
    changer = {
        "command": f"until [ -e {trace.here}/runs ]; do sleep 0.05; done; echo bad > in.txt; touch {trace.here}/go",
        **here,
    }

    ids = [
        hook.submit_stage("s", jobs, policy) for jobs in ([[reader, changer]] if stages == 1 else [[reader], [changer]])
    ]

    assert [job.reason for each in ids for job in finish(hook, each).job_statuses] == ["changed_input"] * 2


def test_the_later_of_two_stages_fails_and_names_the_other(hook, policy, run, tmp_path, trace):
    here = {"working_dir": str(tmp_path / "d"), "outputs": "out"}
    job = {"name": "early", "command": f"cp in.txt out; {trace.count}; {trace.wait}", **here, **text("1")}
    first = hook.submit_stage("first", [job], policy)
    wait_for(trace.runs)

    late = run(late={"command": "cp in.txt out", **here, **text("2")})["late"]
    trace.go()

    assert (late.status, late.outputs) == ("failed", {})
    assert "job 'early' of the stage in " in late.message
    assert finish(hook, first).artifacts == {"early/out": "1"}
    assert run(late={"command": "cp in.txt out", **here, **text("2")})["late"].outputs == {"out": "2"}


def test_a_job_that_was_killed_holds_no_folder(hook, run, policy, tmp_path, trace):
    job = {"working_dir": str(tmp_path / "d"), "outputs": "out"}
    first = hook.submit_stage(
        "first", [{"command": f"echo $PPID $$ >> {trace.here}/pids; {trace.wait}", **job}], policy
    )
    for pid in wait_for(lambda: trace.lines("pids"))[0].split():
        os.kill(int(pid), signal.SIGKILL)
    finish(hook, first)

    assert run(a={"command": "echo 2 > out", **job})["a"].outputs == {"out": "2\n"}


def test_a_job_on_another_host_holds_its_folder_while_its_heart_beats(hook, tmp_path, trace):
    job = {"working_dir": str(tmp_path / "d"), "outputs": "out"}
    hook.submit_stage("first", [{"name": "far", "command": f"{trace.count}; {trace.wait}", **job}])
    wait_for(trace.runs)
    (claim,) = (tmp_path / "w/.folders").glob("*/*/*")
    claim.write_text(claim.read_text().replace("by\t", "by\telsewhere"))

    second = hook.submit_stage("second", [{"command": "touch out", **job}], {"poll_interval": 0.2})
    while hook.check_stage_status(second).status in ("queued", "running"):
        claim.write_text(claim.read_text() + ".\n")
        time.sleep(0.3)

    assert "job 'far'" in hook.get_stage_results(second).job_statuses[0].message


def test_a_retry_gets_its_input_back_if_another_job_has_used_the_folder(run, tmp_path):
    job = {"command": '[ "$HPC_ATTEMPT" = 2 ]; cp in.txt out', "outputs": "out", "working_dir": str(tmp_path / "d")}
    other = job | {"command": "cp in.txt out"}

    jobs = run({"max_concurrent": 1, "retry_max": 1}, a=job | text("a"), b=other | text("b"), c=job | text("c"))

    assert {name: job.outputs for name, job in jobs.items()} == {x: {"out": x} for x in "abc"}
