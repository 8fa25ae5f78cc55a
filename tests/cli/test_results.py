"""`airflow hpc results` and `logs`."""

import csv
import io
import json
import os
from pathlib import Path

import pytest

from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.waiting import wait_for


@pytest.fixture
def site(tmp_path, make_hook):
    connection = {"conn_type": "local", "extra": {**QUICK, "cpus": 4, "work_dir": str(tmp_path / "my [w]")}}
    return connection, make_hook(LocalHook, connection)


def giving(name, value, then="true"):
    command = f'cp "$HPC_PARAMS" "$HPC_OBJECTIVES"; echo > out; {then}'
    return {"name": name, "command": command, "params": value, "outputs": "out"}


def test_results_are_found_by_task_name_status_and_age(hpc, site):
    connection, hook = site
    assert hpc(connection, "results", "site")[1].startswith("No such job has a result there.\n")
    old, new, damaged = (
        hook.run_stage(name, jobs, FAST)
        for name, jobs in (
            ("old", [giving("a1", {"e": 1})]),
            ("new", [giving("a2", {"e": -2.5}), giving("=cmd|' /C x'!A0", {"@k": "+1", "e": [1]}, "false")]),
            ("damaged", [giving("c", {})]),
        )
    )
    origin = Path(new.results_location).parents[1] / "origin.json"
    origin.write_text(json.dumps(json.loads(origin.read_text()) | {"dag_id": "d", "task_id": "t", "run_id": "r"}))
    os.utime(old.results_location, (10**9, 10**9))
    Path(damaged.results_location).write_bytes(b"no gzip")

    def names(*arguments):
        return sorted(
            job["name"][:2] for job in json.loads(hpc(connection, "results", "site", "-o=json", *arguments)[1])["jobs"]
        )

    assert hpc(connection, "results", "site")[0] == 1
    Path(damaged.results_location).unlink()
    assert names() == ["=c", "a1", "a2"]
    assert names("--name", "a*") == names("--status", "completed") == ["a1", "a2"]
    assert names("-d", "d", "-t", "t") == names("--since", "1d") == names("--limit", "2") == ["=c", "a2"]
    assert (names("--stage", "old"), names("--status", "exit_code"), names("-r", "other")) == (["a1"], ["=c"], [])

    code, table = hpc(connection, "results", "site", "--name", "a2")
    location = new.job_statuses[0].files["out"]["location"]
    assert (code, " ".join(table.splitlines()[1].split()[2:])) == (0, f'd.t r a2 completed {{"e": -2.5}} {location}')
    assert "1 stage folder(s) have no list of results" in table

    text = hpc(connection, "results", "site", "-d", "d", "-o", "csv")[1]
    rows = {row["status"]: row for row in csv.DictReader(io.StringIO(text))}
    assert (rows["completed"]["objectives.e"], rows["failed"]["objectives.@k"]) == ("-2.5", "'+1")
    assert rows["failed"]["name"] == "'=cmd|' /C x'!A0"
    assert json.loads(rows["completed"]["files"]) == new.job_statuses[0].files


@pytest.mark.parametrize("pack", [None, {"cpus": 2}])
def test_logs_are_whole_for_each_attempt_and_while_the_job_runs(hpc, site, trace, pack):
    connection, hook = site
    name, policy = "a [1] é", FAST | {"retry_max": 1, "pack": pack}
    hook.run_stage("earlier", [{"name": name, "command": "echo earlier"}], policy)
    flaky = 'seq 50000; echo "attempt $HPC_ATTEMPT" >&2; [ $HPC_ATTEMPT = 2 ]'
    stage_id = hook.submit_stage(
        "s", [{"name": f"x{name}", "command": "true"}, {"name": name, "command": flaky}], policy
    )
    root = Path(finish(hook, stage_id).results_location).parents[1]
    hook.add_jobs(stage_id, [{"name": "late", "command": f"echo so far; {trace.wait}"}])

    def log(*arguments):
        return hpc(connection, "logs", "site", *arguments)

    wait_for(lambda: hook.check_stage_status(stage_id) and log("late") == (0, "so far\n"))
    trace.go()
    finish(hook, stage_id)
    assert log(name) == (0, "".join(f"{n}\n" for n in range(1, 50001)))
    assert [log(name, "--stderr", *more)[1] for more in ((), ("--attempt", "1"))] == ["attempt 2\n", "attempt 1\n"]
    assert (log(name, "--stage", "earlier"), log(f"x{name}")) == ((0, "earlier\n"), (0, ""))
    assert (log("nobody")[0], log(name, "--attempt", "3")[0]) == (2, 2)
    assert (root / "jobs.tsv").read_text().splitlines()[:2] == [f"x{name}\tjobs/0", f"{name}\tjobs/1"]


@pytest.mark.parametrize("pack", [None, {"cpus": 2}])
def test_a_log_is_masked_by_the_secrets_of_the_stage_that_ran_it_or_not_printed(hpc, site, monkeypatch, pack):
    (connection, hook), policy = site, FAST | {"pack": pack}
    monkeypatch.setenv("AIRFLOW_VAR_FIRST", "s3cret-one")
    monkeypatch.setenv("AIRFLOW_VAR_LATER", "s3cret-two")
    plain, first, later = (
        {"name": "plain", "command": "echo s3cret-one"},
        *({"name": name, "command": 'echo "$KEY"', "secrets": {"KEY": f"var:{name}"}} for name in ("first", "later")),
    )
    stage_id = hook.submit_stage("source", [plain, first], policy, reuse_completed="any_task")
    hook.add_jobs(stage_id, [later])
    root = Path(finish(hook, stage_id).results_location).parents[1]
    (reused,) = hook.run_stage("taker", [plain], policy, reuse_completed="any_task").job_statuses
    assert reused.stage_id == stage_id

    def log(*arguments):
        return hpc(connection, "logs", "site", *arguments)

    assert log("first") == log("later") == log("plain", "--stage", "taker") == (0, "***\n")
    assert "s3cret" not in (root / "hidden.jsonl").read_text()
    monkeypatch.delenv("AIRFLOW_VAR_LATER")
    assert log("later") == (1, "")
    (root / "hidden.jsonl").unlink()
    assert (log("first"), log("first", "--unmasked")) == ((1, ""), (0, "s3cret-one\n"))
