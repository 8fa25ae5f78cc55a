"""The part of the contract that is about stages that grow, dependencies and slices."""

import os

import pytest

from airflow_hpc_provider import Job, StopStage
from airflow_hpc_provider.exceptions import InvalidStage
from tests.rigs.waiting import wait_for

FAST = {"poll_interval": 0.5}
TELL = 'cp "$HPC_PARAMS" "$HPC_OBJECTIVES"'
# As most batch scripts begin.
GO_BACK = 'cd "${SLURM_SUBMIT_DIR:-${PBS_O_WORKDIR:-${LS_SUBCWD:-${SGE_O_WORKDIR:-${JH_SUB_CWD:-.}}}}}"'


def by_name(result):
    return {job.name: job.reason or job.status for job in result.job_statuses}


class Campaigns:
    def test_propose_sees_each_result_once_and_can_stop_the_stage(self, hook, site, trace):
        told = []

        def propose(progress):
            told.extend((job.name, job.objectives) for job in progress.fresh)
            if len(progress.ended) == 2:
                assert progress.live == ["slow"]
                raise StopStage
            x = progress.params[progress.ended[-1].name]["x"] + 1 if progress.ended else 0
            return [Job(name=f"x{x}", command=f"{trace.count}; {TELL}", params={"x": x})]

        result = hook.run_stage("s", [Job(name="slow", command=trace.wait)], FAST, propose=propose)
        assert told == [("x0", {"x": 0}), ("x1", {"x": 1})]
        assert by_name(result) == {"slow": "cancelled", "x0": "completed", "x1": "completed"}
        assert (result.success, trace.runs()) == (True, ["x0", "x1"])
        wait_for(lambda: not site.live_jobs())

    def test_files_pass_down_a_chain_and_a_failure_stops_its_own(self, hook, site, trace):
        # The scheduler thinks that "bad" has succeeded.
        jobs = [
            Job(name="good", command="mkdir d; echo made > 'd/a b'"),
            Job(name="bad", command="true", outputs=["never"]),
            Job(name="next", command=f"{trace.count}; cat in", inputs={"job": "good", "source": "d/a b", "path": "in"}),
            Job(name="orphan", command=trace.count, after=["bad"]),
            Job(name="last", command=trace.count, after=["orphan", "next"]),
        ]
        result = hook.run_stage("s", jobs, FAST)
        assert list(by_name(result).values()) == ["completed", "missing_output", "completed", *["upstream_failed"] * 2]
        assert (result.job_statuses[2].stdout, trace.runs()) == ("made\n", ["next"])
        assert result.job_statuses[3].message == "comes after 'bad', which did not complete"
        wait_for(lambda: not site.live_jobs())

    def test_a_job_gathers_the_files_of_those_that_completed(self, hook):
        jobs = [Job(name=f"s{n}", command=f"echo {n} > n; exit {n % 2}") for n in range(3)]
        gathered = {"jobs": "s*", "source": "n", "path": "in", "min_success_ratio": 0.6}
        *_, joint = hook.run_stage("s", [*jobs, Job(command="grep . in/*/n", inputs=gathered)], FAST).job_statuses
        assert (joint.status, joint.stdout) == ("completed", "in/s0/n:0\nin/s2/n:2\n")

    def test_files_keep_their_modes_times_and_empty_folders_all_the_way(self, hook, tmp_path):
        (tmp_path / "d/empty").mkdir(parents=True)
        (tmp_path / "d/in").write_text("in")
        (tmp_path / "d/in").chmod(0o640)
        os.utime(tmp_path / "d/in", (0, 1_500_000_000))
        make = "mkdir d/new; echo > d/out; chmod 700 d/out; touch -d @1600000000 d/out; touch a.bam b.bam"
        taken = [{"job": "p", "source": "d"}, {"job": "p", "source": "*.bam", "path": "bams"}]
        jobs = [
            Job(name="p", command=make, inputs=tmp_path / "d", outputs={"path": "d", "download_to": tmp_path / "got"}),
            Job(name="c", command="echo d/* bams/*; stat -c '%a %Y' d/in d/out", inputs=taken),
        ]
        _, child = hook.run_stage("s", jobs, FAST).job_statuses
        assert child.stdout == "d/empty d/in d/new d/out bams/a.bam bams/b.bam\n640 1500000000\n700 1600000000\n"
        assert sorted(path.name for path in (tmp_path / "got/p/d").iterdir()) == ["new", "out"]
        status = (tmp_path / "got/p/d/out").stat()
        assert (status.st_mode & 0o777, status.st_mtime) == (0o700, 1_600_000_000)

    def test_slices_go_on_from_their_checkpoint_and_spend_no_retry(self, hook):
        command = 'echo "$HPC_SLICE" >> state; [ "$HPC_SLICE" = 2 ] || exit 85'
        (job,) = hook.run_stage("s", [Job(command=command, outputs="state")], {**FAST, "continue_on": 85}).job_statuses
        assert (job.status, job.outputs) == ("completed", {"state": "1\n2\n"})
        assert [(each["status"], each["reason"]) for each in job.history] == [("failed", "exit_code")]

    def test_remote_input_is_used_in_place_or_refused(self, hook, tmp_path):
        (tmp_path / "data").write_text("here")
        jobs = [Job(command="cat data", inputs={"remote": str(tmp_path / "data")})]
        if hook._watcher.scheduler.staging.shares_files:
            assert hook.run_stage("s", jobs, FAST).job_statuses[0].stdout == "here"
        else:
            with pytest.raises(InvalidStage, match="share no folder"):
                hook.run_stage("s", jobs, FAST)
