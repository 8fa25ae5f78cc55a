"""A job that takes the files of many, of which some may fail."""

import pytest

from airflow_hpc_provider.exceptions import InvalidStage


def samples(*commands):
    return {f"s{n}": {"command": f"mkdir -p out; echo {n} > out/a.bam; {each}"} for n, each in enumerate(commands)}


def joint(ratio=None, command="grep -r . in | sort", source="out/a.bam", **more):
    return {
        "command": command,
        "inputs": {"jobs": "s*", "source": source, "path": "in", "min_success_ratio": ratio},
        **more,
    }


def test_each_gets_the_files_of_those_that_completed_or_does_not_run(run):
    jobs = run(
        **samples("true", "exit 3", "echo '{' > $HPC_OBJECTIVES", "sleep 1; echo more > out/b.bam"),
        half=joint(0.5, source="out/*.bam"),
        next={"command": "echo ran", "after": "half"},
        most=joint(0.75),
        orphan={"command": "true", "after": "most"},
        all=joint(),
        picky=joint(0, after="s1"),
    )

    assert jobs["half"].stdout == "in/s0/out/a.bam:0\nin/s3/out/a.bam:3\nin/s3/out/b.bam:more\n"
    assert jobs["half"].message == "ran without the files of 's1', 's2', which did not complete"
    assert jobs["next"].stdout == "ran\n"
    assert {jobs[name].reason for name in ("most", "orphan", "all", "picky")} == {"upstream_failed"}
    assert jobs["most"].message == "needs 3 of 4 jobs, and 's1', 's2' did not complete"


def test_it_waits_for_retries_and_can_be_gathered_from_itself(run):
    flaky = "[ $HPC_ATTEMPT = 2 ] || echo '{' > $HPC_OBJECTIVES"
    top = {"command": "cat */all", "inputs": {"jobs": "[gh]", "source": "all", "min_success_ratio": 0.5}}
    jobs = run(
        {"retry_max": 1},
        **samples("true", flaky),
        g=joint(0.5, "cat in/*/out/a.bam > all"),
        h=joint(command="false"),
        top=top,
    )

    assert (jobs["top"].stdout, jobs["g"].message, jobs["g"].attempts) == ("0\n1\n", None, 1)


@pytest.mark.parametrize("retry", [True, False], ids=["retry", "next run"])
def test_it_runs_again_only_once_a_job_that_was_left_out_completes(again, trace, tmp_path, retry):
    jobs = samples("true", f"test -e {tmp_path}/mended")
    jobs["g"] = joint(0.5, f"{trace.count}; ls > seen; cat seen in/*/out/* > all")
    jobs["last"] = {"command": f"{trace.count}; xargs < all", "inputs": {"job": "g", "source": "all"}}
    jobs = [{"name": name, **job} for name, job in jobs.items()]

    assert again(jobs)["last"]["stdout"] == "in seen 0\n"
    assert (again(jobs, retry)["last"]["stdout"], len(trace.runs())) == ("in seen 0\n", 2)
    (tmp_path / "mended").touch()
    assert (again(jobs, retry)["last"]["stdout"], len(trace.runs())) == ("in seen 0 1\n", 4)


def test_a_jobs_name_stays_one_folder(run):
    jobs = run(
        **{"s/../..": samples("true")["s0"], "s [1] 水": samples("true")["s0"]}, g=joint(command="LC_ALL=C ls in | cat")
    )

    assert jobs["g"].stdout == "s [1] 水\ns%2F..%2F..\n"


def test_an_added_job_gathers_from_those_before_it(hook, policy):
    stage_id = hook.submit_stage("s", [{"name": name, **job} for name, job in samples("true", "false").items()], policy)
    hook.add_jobs(stage_id, [{"name": "g", **joint(0.5)}])

    assert {job.name: job.stdout for job in hook.as_completed(stage_id, timeout=60)}["g"] == "in/s0/out/a.bam:0\n"


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("x", {"jobs": "s*", "source": "a"}, "no other job's name matches 's\\*'"),
        ("s", {"jobs": "s*", "job": "s", "source": "a"}, "either job"),
        ("s", {"job": "s", "source": "a", "min_success_ratio": 0.5}, "from many jobs"),
        ("s", {"jobs": "s*", "source": "../a"}, "outside the job's working folder"),
    ],
)
def test_mistakes_are_refused(hook, name, given, words):
    with pytest.raises(InvalidStage, match=words):
        hook.submit_stage("s", [{"name": name, "command": "true"}, {"command": "true", "inputs": given}])
