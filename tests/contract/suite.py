"""What every scheduler must do. To run it, subclass `Contract` and give it a `site` fixture."""

import json
import shlex
import time
import uuid
from abc import ABC, abstractmethod
from pathlib import Path

import psutil
import pytest

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage
from tests.conftest import QUICK
from tests.contract.campaigns import GO_BACK, Campaigns
from tests.contract.packing import Packing
from tests.files.later_stage import one, run_after, some
from tests.rigs.waiting import wait_for

AWKWARD = 'it\'s "odd" $(touch pwned) `id` ${HOME} \\n; & é 景 * %j !x'
FAST = {"poll_interval": 0.5}


class Site(ABC):
    """A scheduler under test, whose jobs run on this machine."""

    hook_class: type
    #: Resources that it cannot honour.
    impossible: dict

    @abstractmethod
    def connection(self, **extras):
        """An Airflow connection, as JSON."""

    @abstractmethod
    def live_jobs(self):
        """Empty when nothing is queued or running."""

    @abstractmethod
    def lose_next_reply(self):
        """Accept the next submission, but report an error."""

    @abstractmethod
    def refuse_next(self):
        """Refuse the next submission for good."""

    @abstractmethod
    def break_status(self, garbage):
        """Make status queries fail, or answer with garbage, until `mend`."""

    @abstractmethod
    def mend(self):
        """Undo `break_status`."""

    @abstractmethod
    def kill_from_outside(self):
        """End every running job, as an administrator would."""


def finish(hook, stage_id):
    wait_for(lambda: hook.check_stage_status(stage_id).status not in ("queued", "running"))
    return hook.get_stage_results(stage_id)


def endings(result):
    return [(job.status, job.reason) for job in result.job_statuses]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Trace:
    """Files by which payloads show what they did, and by which a test lets them go on."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.here = shlex.quote(str(folder))
        self.count = f'echo "$HPC_JOB_NAME" >> {self.here}/runs'
        self.wait = f"for _ in $(seq 3000); do [ ! -e {self.here}/go ] || break; sleep 0.1; done"
        self.linger = f"sleep 300 & echo $! >> {self.here}/pids; {self.count}; wait"

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def runs(self):
        return sorted(self.lines("runs"))

    def go(self):
        (self.folder / "go").touch()

    def survivors(self):
        return [pid for pid in map(int, self.lines("pids")) if is_alive(pid)]


def objective(x, scale=1):
    import math

    print("computing")
    return {"y": math.sqrt(x) * scale, "undefined": float("nan")}


def doubled(value):
    return value * 2


def lengths(value):
    return [type(value).__name__, *map(len, value)]


def explode():
    raise ValueError("the mesh is tangled")


class Contract(Campaigns, Packing):
    @pytest.fixture
    def hook(self, site, make_hook):
        return make_hook(site.hook_class, site.connection(**QUICK))

    def test_connection_test_says_what_answered(self, hook):
        ok, message = hook.test_connection()
        assert ok, message
        assert message

    def test_stage_gives_each_jobs_result_in_order(self, hook):
        command = 'echo "out $HPC_JOB_INDEX $HPC_ATTEMPT"; echo err >&2; cp "$HPC_PARAMS" "$HPC_OBJECTIVES"'
        jobs = [Job(name="z", command=command, params={"n": 0}), {"command": command, "params": {"n": 1}}]
        result = hook.run_stage("my_stage", jobs, FAST)
        assert (result.success, result.error_message, result.stage_name) == (True, None, "my_stage")
        assert [job.job_id for job in result.job_statuses] == ["my_stage_z_0", "my_stage_job_1_1"]
        for index, job in enumerate(result.job_statuses):
            assert (job.status, job.return_code, job.attempts, job.reason) == ("completed", 0, 1, None)
            assert (job.stdout, job.stderr, job.objectives) == (f"out {index} 1\n", "err\n", {"n": index})
            assert job.metrics["start_time"] <= job.metrics["end_time"]
        assert len({job.native_id for job in result.job_statuses} - {None}) == 2

    def test_what_jobs_write_is_read_in_the_connections_encoding(self, site, make_hook):
        hook = make_hook(site.hook_class, site.connection(**QUICK, encoding="gbk"))
        command = r"""printf '{"el": "\xcc\xfa"}' | tee "$HPC_OBJECTIVES" >&2"""
        (job,) = hook.run_stage("gbk", [Job(command=command)], FAST).job_statuses
        assert (job.objectives, job.stderr) == ({"el": "铁"}, '{"el": "铁"}')

    def test_empty_stage_succeeds(self, hook):
        stage_id = hook.submit_stage("empty", [])
        status = hook.check_stage_status(stage_id)
        assert (status.status, status.total_jobs, status.progress) == ("completed", 0, None)
        assert hook.get_stage_results(stage_id).success

    def test_one_failure_leaves_the_others_alone_and_is_explained(self, hook):
        commands = {"a": "true", "bad": "echo no convergence >&2; exit 3", "pipe": "false | cat; echo on"}
        result = hook.run_stage("s", [Job(name=name, command=text) for name, text in commands.items()], FAST)
        assert endings(result) == [("completed", None), ("failed", "exit_code"), ("failed", "exit_code")]
        assert [job.return_code for job in result.job_statuses] == [0, 3, 1]
        assert not result.success
        for expected in ("Some jobs failed in stage 's'", "bad", "code 3", "no convergence"):
            assert expected in result.error_message

    def test_text_arrives_unchanged(self, hook):
        job = Job(
            name=AWKWARD,
            command='printf "%s\\n" "$HPC_JOB_NAME" "$VALUE" "$FROM_SETUP"; cat in*; ls; '
            'cp "$HPC_PARAMS" "$HPC_OBJECTIVES"',
            env={"VALUE": AWKWARD + "\nmore"},
            setup=[f"FROM_SETUP={shlex.quote(AWKWARD)}"],
            params={AWKWARD: [AWKWARD]},
            inputs=[{"text": AWKWARD + "\n", "path": "in $(put) 'x'"}],
        )
        (status,) = hook.run_stage(AWKWARD, [job], FAST).job_statuses
        assert status.stdout.splitlines() == [AWKWARD, AWKWARD, "more", AWKWARD, AWKWARD, "in $(put) 'x'"]
        assert status.objectives == {AWKWARD: [AWKWARD]}

    def test_airflows_environment_stays_behind(self, hook, monkeypatch):
        monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "s3cret")
        monkeypatch.setenv("CLOUD_PASSWORD", "s3cret")
        job = Job(command="env > env.txt", outputs=["env.txt"])
        seen = hook.run_stage("s", [job], FAST).artifacts["job_0/env.txt"]
        assert "HPC_JOB_NAME=job_0" in seen
        assert "s3cret" not in seen
        assert "AIRFLOW_CONN" not in seen

    def test_failing_setup_fails_the_job_before_its_command(self, hook, trace):
        result = hook.run_stage("s", [Job(command=trace.count, setup=["true", "false && true", "true"])], FAST)
        assert endings(result) == [("failed", "exit_code")]
        assert "setup entry 2" in result.error_message
        assert trace.runs() == []

    def test_only_the_failed_job_is_retried_and_only_so_often(self, hook, trace):
        checks = {"good": "true", "flaky": '[ "$HPC_ATTEMPT" = 2 ]', "bad": "false"}
        jobs = [Job(name=name, command=f"{trace.count}; {check}") for name, check in checks.items()]
        result = hook.run_stage("s", jobs, Policy(FAST, retry_max=2))
        assert [(job.status, job.attempts) for job in result.job_statuses] == [
            ("completed", 1),
            ("completed", 2),
            ("failed", 3),
        ]
        assert trace.runs() == ["bad"] * 3 + ["flaky"] * 2 + ["good"]

    def test_max_concurrent_is_a_ceiling(self, hook, trace):
        command = f"echo +1 >> {trace.here}/load; sleep 1; echo -1 >> {trace.here}/load"
        assert hook.run_stage("s", [Job(command=command)] * 4, Policy(FAST, max_concurrent=2)).success
        steps = list(map(int, trace.lines("load")))
        assert len(steps) == 8
        assert max(sum(steps[:end]) for end in range(9)) <= 2

    def test_timeout_stops_the_job_even_if_it_then_exits_zero(self, hook, trace):
        job = Job(command=f"trap 'exit 0' TERM; {trace.linger}")
        result = hook.run_stage("s", [job], Policy(FAST, timeout_sec=2))
        assert endings(result) == [("failed", "timeout")]
        wait_for(lambda: not trace.survivors())

    def test_fail_fast_cancels_the_rest(self, hook, site, trace):
        jobs = [Job(command=trace.linger), Job(command=f"until [ -s {trace.here}/runs ]; do sleep 0.1; done; false")]
        result = hook.run_stage("s", jobs, Policy(FAST, fail_fast=True))
        assert endings(result) == [("cancelled", "cancelled"), ("failed", "exit_code")]
        wait_for(lambda: not site.live_jobs() and not trace.survivors())

    def test_cancel_stage_leaves_nothing_running(self, hook, site, trace):
        stage_id = hook.submit_stage("s", [Job(command=trace.linger)] * 3, Policy(FAST, max_concurrent=1, retry_max=1))
        wait_for(trace.runs)
        with pytest.raises(RuntimeError, match="has not ended"):
            hook.get_stage_results(stage_id)
        assert hook.cancel_stage(stage_id)
        wait_for(lambda: not site.live_jobs() and not trace.survivors())
        assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled")] * 3
        assert hook.check_stage_status(stage_id).status == "cancelled"
        assert not hook.cancel_stage(stage_id)
        assert len(trace.runs()) == 1

    def test_cancel_job_spares_the_others(self, hook, trace):
        stage_id = hook.submit_stage("s", [Job(command=trace.linger), Job(command=trace.wait)], FAST)
        wait_for(lambda: hook.check_status(stage_id, "s_job_0_0").status == "running" and trace.runs())
        assert hook.cancel_job(stage_id, "s_job_0_0")
        trace.go()
        assert endings(finish(hook, stage_id)) == [("cancelled", "cancelled"), ("completed", None)]
        assert not hook.cancel_job(stage_id, "s_job_1_1")
        assert hook.check_status(stage_id, "invented").status == "unknown"

    def test_another_hook_takes_the_stage_up(self, hook, site, trace):
        stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
        wait_for(trace.runs)
        hook._close()
        trace.go()
        other = site.hook_class(hook.conn_id, state_dir=hook.state_dir)
        assert finish(other, stage_id).success
        assert trace.runs() == ["job_0"]
        with pytest.raises(KeyError):
            other.check_stage_status("0" * 32)

    def test_lost_reply_runs_each_job_once(self, hook, site, trace):
        site.lose_next_reply()
        result = hook.run_stage("s", [Job(command=trace.count)] * 2, FAST)
        assert result.success, result.error_message
        wait_for(lambda: not site.live_jobs())
        assert trace.runs() == ["job_0", "job_1"]

    def test_refusal_is_final(self, hook, site, trace):
        site.refuse_next()
        result = hook.run_stage("s", [Job(command=trace.count)], Policy(FAST, retry_max=2))
        (job,) = result.job_statuses
        assert (job.status, job.reason, job.return_code, job.attempts) == ("failed", "rejected", -1, 1)
        assert job.stderr
        assert trace.runs() == []

    @pytest.mark.parametrize("garbage", [False, True], ids=["errors", "garbage"])
    def test_broken_status_queries_change_nothing(self, site, make_hook, trace, garbage):
        hook = make_hook(site.hook_class, site.connection(**QUICK | {"grace_period": 1}))
        stage_id = hook.submit_stage("s", [Job(command=f"{trace.count}; {trace.wait}")], FAST)
        wait_for(lambda: hook.check_stage_status(stage_id).status == "running")
        site.break_status(garbage)
        until = time.time() + 3
        while time.time() < until:
            assert hook.check_stage_status(stage_id).counts == {"running": 1}
            time.sleep(0.2)
        site.mend()
        trace.go()
        assert finish(hook, stage_id).success
        assert trace.runs() == ["job_0"]

    def test_an_outage_has_a_limit(self, site, make_hook, trace):
        hook = make_hook(site.hook_class, site.connection(**QUICK, outage_limit=1))
        stage_id = hook.submit_stage("s", [Job(command=trace.wait)], FAST)
        site.break_status(False)
        with pytest.raises(ClusterUnreachable, match="outage_limit"):
            finish(hook, stage_id)
        site.mend()
        trace.go()
        assert finish(hook, stage_id).success

    def test_job_killed_from_outside_is_no_success(self, hook, site, trace):
        stage_id = hook.submit_stage("s", [Job(command=f"trap 'exit 0' TERM; {trace.linger}")], FAST)
        wait_for(trace.runs)
        site.kill_from_outside()
        result = finish(hook, stage_id)
        assert not result.success
        assert result.job_statuses[0].status in ("failed", "cancelled")

    def test_what_cannot_be_honoured_is_refused_before_submitting(self, hook, site, trace):
        with pytest.raises(InvalidStage, match="second"):
            hook.run_stage(
                "s", [Job(command=trace.count), Job(name="second", command="true", resources=site.impossible)]
            )
        assert not site.live_jobs()
        assert trace.runs() == []

    def test_functions_return_values_and_tracebacks(self, hook):
        result = hook.run_stage(
            "s", [Job(function=objective, params={"x": 4, "scale": 3}), Job(function=explode)], FAST
        )
        assert endings(result) == [("completed", None), ("failed", "exit_code")]
        assert result.job_statuses[0].objectives == {"y": 6.0, "undefined": "NaN"}
        assert "ValueError: the mesh is tangled" in result.error_message

    def test_functions_are_imported_from_a_source_dir(self, hook, tmp_path):
        (tmp_path / "src/physics").mkdir(parents=True)
        (tmp_path / "src/physics/model.py").write_text("G = 10\ndef weight(mass):\n    return mass * G\n")
        job = Job(function="physics.model:weight", params={"mass": 7}, source_dir=tmp_path / "src")
        assert hook.run_stage("s", [job], FAST).job_statuses[0].objectives == 70

    def test_pickled_objects_pass_from_stage_to_stage(self, hook, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        first = Job(function=doubled, params={"value": (b"a" * 20_000,)}, serializer="pickle")
        result = hook.run_stage("s", [first], FAST)
        assert result.success, result.error_message
        result = hook.run_stage("s", [Job(function=lengths, params={"value": result.job_statuses[0].objectives})], FAST)
        assert result.job_statuses[0].objectives == ["tuple", 20_000, 20_000], result.error_message

    def test_script_saved_on_windows_runs_and_is_untouched(self, hook, tmp_path):
        saved = "\ufeff#!/bin/sh\r\nfalse\r\necho café > out.txt".encode()
        (tmp_path / "run.sh").write_bytes(saved)
        result = hook.run_stage("s", [Job(script=tmp_path / "run.sh", outputs="out.txt")], FAST)
        assert result.artifacts == {"job_0/out.txt": "café\n"}, result.error_message
        assert (tmp_path / "run.sh").read_bytes() == saved

    def test_files_go_in_and_come_out(self, hook, tmp_path):
        (tmp_path / "data/deep").mkdir(parents=True)
        (tmp_path / "data/deep/table.csv").write_text("a;b\r\n1;2\r\n")
        # So many travel as a folder.
        for number in range(10):
            (tmp_path / f"data/tell, {number}").write_text(f"echo {number}")
            (tmp_path / f"data/tell, {number}").chmod(0o755)
        job = Job(
            command="cp data/deep/table.csv .; echo 1 > r1.txt; 'data/tell, 2' > r2.txt; printf '\\0\\1' > raw.bin",
            inputs=[tmp_path / "data"],
            outputs=[
                "r*.txt",
                {"path": "table.csv", "format": "csv"},
                {"path": "raw.bin", "download_to": tmp_path / "got"},
                {"path": "absent", "required": False},
            ],
        )
        result = hook.run_stage("s", [job], FAST)
        assert result.artifacts == {
            "job_0/r1.txt": "1\n",
            "job_0/r2.txt": "2\n",
            "job_0/table.csv": [{"a": "1", "b": "2"}],
            "job_0/raw.bin": {"location": str(tmp_path / "got/job_0/raw.bin"), "size": 2},
        }, result.error_message
        assert (tmp_path / "got/job_0/raw.bin").read_bytes() == b"\0\1"
        files = result.job_statuses[0].files
        assert {path: each["size"] for path, each in files.items()} == {
            "r1.txt": 2,
            "r2.txt": 2,
            "table.csv": 10,
            "raw.bin": 2,
        }
        assert files["raw.bin"] == {**result.artifacts["job_0/raw.bin"], "conn_id": None}
        location, conn_id = files["r2.txt"]["location"], files["r2.txt"]["conn_id"]
        assert conn_id == (None if hook.conn_type in ("bohrium", "panda") else hook.conn_id)
        assert location is None if hook.conn_type == "panda" else Path(location).read_text() == "2\n"
        later = run_after(
            result,
            hook,
            [Job(command="cat r2.txt; wc -c < job_0/raw.bin", inputs=[one("r2.txt"), some("*.bin")])],
            FAST,
        )
        assert later.job_statuses[0].stdout == "2\n2\n", later.error_message

    def test_a_job_in_scratch_publishes_or_is_refused_with_the_reason(self, site, hook):
        work_dir = site.connection().get("extra", {}).get("work_dir")
        output = {"path": "a b", "publish_to": f"{work_dir or '~'}/{uuid.uuid4().hex}", "save_as": "{job}.txt"}
        command = "echo 1 >'a b'; chmod 640 'a b'; touch -d @1500000000 'a b'; : >litter"
        jobs = [Job(command=command, scratch=True, outputs=output)]
        if hook.conn_type in ("bohrium", "panda") or (hook.conn_type == "clusterx" and not work_dir):
            with pytest.raises(InvalidStage, match="share none with us"):
                hook.run_stage("s", jobs, FAST)
            return
        (job,) = hook.run_stage("s", jobs, FAST).job_statuses
        published = Path(job.files["a b"]["location"])
        status = published.stat()
        assert (published.name, published.read_text()) == ("job_0.txt", "1\n")
        assert (status.st_mode & 0o777, status.st_mtime) == (0o640, 1500000000)
        assert not Path(job.work_dir, "litter").exists()

    def test_per_task_starts_each_rank_and_gives_the_first_ones_value(self, hook):
        tasks = 1 if hook.conn_type in ("htcondor", "panda", "spooler") else 2
        command = 'echo "rank $RANK of $WORLD_SIZE"; echo "$((RANK + 5))" >"$HPC_OBJECTIVES"'
        jobs = [Job(command=command, per_task=True, resources={"tasks_per_node": tasks})]
        (job,) = hook.run_stage("s", jobs, FAST).job_statuses
        assert (job.status, job.objectives) == ("completed", 5), job
        assert all(f"rank {rank} of {tasks}" in job.stdout for rank in range(tasks))

    def test_missing_and_unusable_results_fail_their_job_alone(self, site, make_hook):
        hook = make_hook(site.hook_class, site.connection(**QUICK | {"grace_period": 2}))
        write = 'echo {} > "$HPC_OBJECTIVES"'.format
        jobs = [
            Job(command="true", outputs=["result.txt"]),
            Job(command=write("not json")),
            Job(command=write(shlex.quote(json.dumps({"__type": 1})))),
            Job(command=write("-Infinity")),
        ]
        result = hook.run_stage("s", jobs, FAST)
        assert [job.reason for job in result.job_statuses] == ["missing_output", "bad_output", "bad_output", None]
        assert "result.txt" in result.job_statuses[0].message
        assert result.job_statuses[3].objectives == "-Infinity"

    def test_a_job_that_goes_to_where_it_was_submitted_is_in_its_own_folder(self, hook):
        command = f'{GO_BACK}; echo "$HPC_JOB_INDEX" >>seen; cp seen "$HPC_OBJECTIVES"'
        result = hook.run_stage("s", [Job(command=command)] * 2, FAST)
        assert [job.objectives for job in result.job_statuses] == [0, 1], result.error_message

    def test_a_huge_log_is_given_by_its_tail(self, hook):
        (job,) = hook.run_stage("s", [Job(command="seq 500000; echo the end")], FAST).job_statuses
        assert job.stdout.endswith("500000\nthe end\n")
        assert len(job.stdout) <= 8192


def trail(job):
    """The nodes of each of its attempts."""
    return [node for each in (*job.history, job.model_dump()) for node in each["nodes"]]
