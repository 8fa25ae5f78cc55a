"""A job that takes the files of many, of which some may fail."""

import shutil

import pytest

from airflow_hpc_provider.exceptions import InvalidStage
from tests.contract.suite import FAST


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


def test_many_files_arrive_as_they_were_with_few_processes(hook, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cksum").write_text(f'#!/bin/sh\necho >>{tmp_path}/sums; exec {shutil.which("cksum")} "$@"\n')
    (tmp_path / "bin/cksum").chmod(0o755)
    make = 'echo $HPC_JOB_INDEX >"a [1]"; chmod 750 a*; touch -d @1000000000 a*'
    jobs = [{"name": f"s{n:03}", "command": make} for n in range(260)]
    jobs[7]["command"] = f"{make}; mv a* real; ln -s real 'a [1]'"
    jobs.append(joint(None, "cat in/*/* | xargs; stat -c '%F %a %Y' in/*/* | uniq -c", "a [1]"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
        last = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 4}}).job_statuses[-1]

    assert last.stdout.split() == [*map(str, range(260)), "260", "regular", "file", "750", "1000000000"]
    # Each parent has stamped its own file.
    assert 0 < len((tmp_path / "sums").read_text()) - 260 < 10


def test_one_changed_file_among_them_fails_the_job(run, tmp_path):
    meddler = {"command": f"echo more | tee -a {tmp_path}/w/*/jobs/1/work/out/a.bam", "after": "s1"}
    jobs = run(**samples("true", "true", "true"), meddler=meddler, g=joint(after="meddler"))

    assert jobs["g"].reason == "changed_input"
    assert "jobs/1/work/out/a.bam has changed" in jobs["g"].message


def test_a_retry_keeps_what_it_has_made_of_its_inputs(run):
    command = "echo $HPC_ATTEMPT >>in/s1/out/a.bam; [ $HPC_ATTEMPT = 2 ]; cat in/*/out/*"

    assert run({"retry_max": 1}, **samples("true", "true"), g=joint(None, command))["g"].stdout == "0\n1\n1\n2\n"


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
