"""Reruns, reuse from other runs and usage, packed or not. Each try is driven as a worker would, with no Airflow."""

import logging
import shutil
from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli.usage import csv_lines
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine.stage import Stage
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import FolderStore, load_ledger
from airflow_hpc_provider._core.engine.steps import offers
from airflow_hpc_provider._core.engine.steps.rerun import Rerun
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration, begin_try
from airflow_hpc_provider._core.engine.views import usage
from airflow_hpc_provider._core.engine.views.report import shown_jobs
from airflow_hpc_provider._core.engine.watch.tracker import Tracker
from airflow_hpc_provider._core.model import sizes
from airflow_hpc_provider._core.model.ledger import Ledger, Try
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, Trace

either_way = pytest.mark.parametrize("policy", [{}, {"pack": {"cpus": 2, "walltime": "1h"}}], ids=["plain", "packed"])


class Task:
    def __init__(self, hook, folder):
        self.hook, self.folder, self.trace = hook, folder, Trace(folder / "trace")

    def job(self, name, command="true", **fields):
        return Job(name=name, command=f"{self.trace.count}; {command}", **fields)

    def store(self, run):
        (self.folder / run).mkdir(exist_ok=True)
        return FolderStore(self.folder / run)

    def logs(self, run):
        """As the command line has them, with no login."""
        logs = StageLogs(self.store(run), load_ledger(self.store(run)), read_only=True)
        if logs.can_load:
            portal.run(logs.load_jobs())
        return logs

    def run(self, run, jobs, policy, task_id="t", **arguments):
        """A run's first try, or one after a clear. Gives the jobs that ran, and all by name."""
        store, before = self.store(run), len(self.trace.lines("runs"))
        if ledger := load_ledger(store):
            begin_try(ledger, Try(max_tries=ledger.current.max_tries + 1))
        ledger = ledger or Ledger(stage_name="s", scheduler="local", origin={"dag_id": "d", "task_id": task_id})
        stage = Stage(Tracker(self.hook._watcher, ledger, logging.getLogger()), store, storage_at(self.folder))
        result = portal.run(stage.run(lambda: Declaration(jobs, policy=FAST | policy, **arguments)))
        for step in (usage.record, offers.write):
            portal.run(step(stage.logs, self.hook._watcher.scheduler, result))
        return sorted(self.trace.lines("runs")[before:]), {job.name: job for job in shown_jobs(result)}


@pytest.fixture
def task(make_hook, tmp_path):
    extra = {**QUICK, "work_dir": str(tmp_path / "work"), "cpus": 4}
    return Task(make_hook(LocalHook, {"conn_type": "local", "extra": extra}), tmp_path)


@either_way
def test_a_rerun_keeps_the_other_verdicts_and_usage_counts_each_run_once(task, policy):
    jobs = [
        task.job("a"),
        task.job("b", after="a"),
        task.job("c"),
        task.job("bad", "false"),
        task.job("d", after="bad"),
    ]
    task.run("1", jobs, policy)
    for names, said in ((["aa"], "no job 'aa'. Did you mean 'a'"), (["d"], "come after 'bad'")):
        with pytest.raises(InvalidStage, match=said):
            Rerun.of(task.logs("1"), names)

    Rerun.of(task.logs("1"), ["a"]).ask(task.store("1"))
    ran, statuses = task.run("1", jobs, policy)

    assert ran == ["a", "b"]
    assert [job.reason for job in statuses.values()] == [None, None, None, "exit_code", "upstream_failed"]
    # The wish does not outlast its try.
    assert task.run("1", jobs, policy)[0] == ["a", "b", "bad", "c"]
    entries = usage.usage_in(task.store("1")).entries
    attempts, asked, used = (sum(getattr(each, figure) for each in entries) for figure in usage.FIGURES[:3])
    assert (attempts, asked) == ((3, 6) if policy else (10, used))
    assert 0 < used < 0.1


@either_way
def test_another_runs_result_is_taken_only_while_its_outputs_are_as_they_were(task, policy):
    def run(name, version=1, **arguments):
        jobs = [
            task.job("a", "echo $RANDOM > x", outputs="x"),
            task.job("b", f"cat x; : {version}", inputs={"job": "a", "source": "x"}),
            task.job("c", "echo 1 > y", outputs="y"),
            task.job("bad", "false"),
        ]
        return task.run(name, jobs, policy, reuse_completed="any_run", **arguments)

    _, first = run("1")
    Path(first["c"].work_dir, "y").write_text("changed")
    ran, second = run("2", version=2)

    assert ran == ["b", "bad", "c"]
    assert second["b"].stdout == second["a"].outputs["x"] == first["a"].outputs["x"]

    Rerun.of(task.logs("2"), ["b"]).ask(task.store("2"))
    assert run("2", version=2)[0] == ["b"]
    # Without its parent, the second run's "b" is of no use either.
    shutil.rmtree(Path(first["a"].work_dir).parents[2])
    assert run("3", version=2)[0] == ["a", "b", "bad"]
    assert run("4", task_id="other")[0] == ["a", "b", "bad", "c"]


def test_a_large_stage_has_secrets_and_reruns_its_failures(task, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_LISTED", 2)
    monkeypatch.setenv("AIRFLOW_VAR_WORD", "first-word")
    jobs = [
        task.job(name, '[ "$W" = second-word ] || { echo $W; exit 1; }', secrets={"W": "var:word"}) for name in "ab"
    ]
    jobs.append(task.job("c"))
    arguments = {"jobs": [], "policy": {"pack": {"cpus": 2}}, "jobs_from": lambda: jobs}
    assert [job.stdout for job in task.run("1", **arguments)[1].values()] == ["***\n"] * 2

    monkeypatch.setenv("AIRFLOW_VAR_WORD", "second-word")
    Rerun.of(task.logs("1"), None).ask(task.store("1"))

    assert task.run("1", **arguments) == (["a", "b"], {})
    assert sum(each.attempts for each in usage.usage_in(task.store("1")).entries) == 2

    Rerun.of(task.logs("1"), ["cc"]).ask(task.store("1"))
    with pytest.raises(InvalidStage, match="no job 'cc'"):
        task.run("1", **arguments)
    Rerun.of(task.logs("1"), ["c"]).ask(task.store("1"))
    assert task.run("1", **arguments) == (["c"], {})


@pytest.mark.parametrize("listed", [50_000, 2], ids=["listed", "counted"])
def test_a_search_takes_what_other_runs_have_computed(task, monkeypatch, listed):
    monkeypatch.setattr(sizes, "MOST_LISTED", listed)
    told = {}

    def run(name, last):
        def propose(progress):
            told.update((job.name, job.objectives) for job in progress.fresh)
            if progress.live or (step := len(progress.ended) - 2) > last:
                return []
            return [task.job(f"s{step}", double, inputs={"job": f"s{step - 1}", "source": "n"})]

        double = "echo $((2 * $(cat n))) | tee next > $HPC_OBJECTIVES; mv next n"
        first = [task.job("s0", "echo 1 > n"), task.job("x"), task.job("y")]
        return task.run(name, first, {"pack": {"cpus": 2}}, reuse_completed="any_run", propose=propose)[0]

    assert run("1", last=2) == ["s0", "s1", "s2", "x", "y"]
    told.clear()
    assert run("2", last=3) == ["s3"]
    assert told == {"s0": None, "x": None, "y": None, "s1": 2, "s2": 4, "s3": 8}


def test_a_name_stays_text_in_a_spreadsheet():
    names = ["physics", "=1+1", "-x", "@a", "\t=1", "007", "sept1", "TRUE", 'a;=b,"c"']
    rows = [{"account": name} | dict.fromkeys(usage.FIGURES, 1) for name in names]

    cells = [line.removesuffix(",1,1,1,1,1") for line in csv_lines({"by": "account", "usage": rows})][1:]

    wanted = ["physics", "'=1+1", "'-x", "'@a", "'\\t=1", "'007", "'sept1", "'TRUE", 'a;=b,""c""']
    assert cells == [f'"{each}"' for each in wanted]
