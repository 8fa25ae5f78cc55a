"""``airflow hpc run``: scripts as one stage, from a shell."""

import asyncio
import contextlib
import glob
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli.display import Report, printable, table
from airflow_hpc_provider._airflow.cli.target import WrongArgument, json_argument
from airflow_hpc_provider._airflow.connections import storage_at
from airflow_hpc_provider._core.engine.decide.progress import live_ids, progress_of, stage_status
from airflow_hpc_provider._core.engine.shared_stage import SharedStage
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult, StageStatus

_STAGE_NAME = "run"
_REFRESH = 0.5
_LONGEST_NAME = 200
_ORDER = ("queued", "running", "completed", "failed", "cancelled")


def run(hook: BaseHpcHook, args: Namespace) -> Report:
    if args.detach and (clash := [name for name in ("timeout", "fail_fast", "dry_run") if getattr(args, name)]):
        raise WrongArgument(f"--{clash[0].replace('_', '-')} cannot be used with --detach. Leave one out.")
    try:
        if args.dry_run:
            planned = hook.plan(_STAGE_NAME, *_declared(args))
            return {
                "ok": all(each.accepted is not False for each in planned),
                "plan": [e.model_dump() for e in planned],
            }
        stage = hook._stages.get(hook.submit_stage(_STAGE_NAME, *_declared(args)), storage_at(Path.cwd()))
    except InvalidStage as error:
        raise WrongArgument(str(error)) from None
    if not args.detach:
        return _see_through(hook, stage, args)
    progress = progress_of(stage.ledger)
    return _report(stage, portal.run(stage.statuses()), args.ignore_errors or not progress.hopeless) | {
        "unsent": len(progress.due | progress.waiting)
    }


def wait(hook: BaseHpcHook, args: Namespace) -> Report:
    try:
        stage = hook._stages.get(args.stage_id, storage_at(Path.cwd()))
    except (InvalidStage, KeyError) as error:
        raise WrongArgument(error.args[0]) from None
    return _see_through(hook, stage, args)


def _see_through(hook: BaseHpcHook, stage: SharedStage, args: Namespace) -> Report:
    with _cancelling(hook, stage), _meter(stage) as show:
        result = portal.run(_follow(stage, args.timeout, show))
    if result is None:
        errors = [f"The jobs had not ended after {args.timeout} s. {_cancel(hook, stage)}"]
        return _report(stage, portal.run(stage.statuses()), args.ignore_errors and not live_ids(stage.ledger)) | {
            "errors": errors
        }
    ok = args.ignore_errors or not progress_of(stage.ledger).hopeless
    return _report(stage, result.job_statuses or [], ok) | {"failures": result.error_message}


def _report(stage: SharedStage, jobs: list[JobStatus], ok: bool) -> Report:
    return {"ok": ok, "stage_id": stage.ledger.stage_id, "jobs": [job.model_dump() for job in jobs]}


def lines(report: Report) -> Iterator[str]:
    if "plan" in report:
        yield from _plan_lines(report["plan"])
        return
    rows = [
        [job["name"], job["native_id"] or "", job["reason"] or job["status"], job["work_dir"] or ""]
        for job in report["jobs"]
    ]
    yield from table([["JOB", "ID", "STATUS", "FOLDER"], *rows])
    if report.get("failures"):
        yield from map(printable, ["", *report["failures"].splitlines()])
    if "unsent" in report:
        words = [report["conn_id"] or "-", report["stage_id"], "--scheduler", report["scheduler"]]
        yield ""
        yield printable(f"To wait for them: airflow hpc wait {shlex.join(words)}")
        if report["unsent"]:
            yield f"{report['unsent']} job(s) could not be queued yet, and are sent only while that command runs."


class Interrupted(KeyboardInterrupt):
    """Says what became of the jobs."""


def _declared(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    defaults, policy = json_argument("--job-defaults", args.job_defaults), json_argument("--policy", args.policy)
    jobs = []
    for path in dict.fromkeys(args.scripts):
        is_glob = glob.has_magic(path) and (args.remote or not Path(path).exists())
        name = {} if is_glob else {"name": printable(path)[-_LONGEST_NAME:]}
        jobs.append(defaults | {"remote_script" if args.remote else "script": path, **name})
    return jobs, policy | ({"fail_fast": True} if args.fail_fast else {})


async def _follow(
    stage: SharedStage, timeout: int | None, show: Callable[[StageStatus], None]
) -> StageExecutionResult | None:
    """None if the time has run out."""
    running, began = asyncio.create_task(stage.run()), time.monotonic()
    try:
        while not running.done():
            if timeout and time.monotonic() >= began + timeout:
                return None
            await asyncio.wait([running], timeout=_REFRESH)
            show(stage_status(stage.ledger))
        return running.result()
    finally:
        running.cancel()
        await asyncio.wait([running])


@contextlib.contextmanager
def _cancelling(hook: BaseHpcHook, stage: SharedStage) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print("Cancelling the jobs.", file=sys.stderr)
        raise Interrupted(_cancel(hook, stage)) from None
    except Exception:
        print(printable(_cancel(hook, stage)), file=sys.stderr)
        raise


def _cancel(hook: BaseHpcHook, stage: SharedStage) -> str:
    hook.cancel_stage(stage.ledger.stage_id)
    if left := live_ids(stage.ledger):
        return f"The cancelling of {left} is unconfirmed. End them on the cluster."
    return "No job is left running."


@contextlib.contextmanager
def _meter(stage: SharedStage) -> Iterator[Callable[[StageStatus], None]]:
    """A bar on a terminal. Elsewhere, a line whenever the counts change."""
    console, told = Console(stderr=True), [""]
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=len(stage.ledger.slots))

        def show(status: StageStatus) -> None:
            counts = ", ".join(f"{status.counts[state]} {state}" for state in _ORDER if state in status.counts)
            bar.update(task, completed=status.completed_jobs, description=counts)
            if bar.disable and counts != told[0]:
                told[0] = counts
                print(counts, file=sys.stderr, flush=True)

        log, stage.tracker.log = stage.tracker.log, _AboveTheBar(console)
        try:
            yield show
        finally:
            stage.tracker.log = log


class _AboveTheBar:
    def __init__(self, console: Console) -> None:
        self._console = console

    def info(self, message: str, /, *args: Any) -> None:
        self._console.out(printable(message % args), highlight=False)

    warning = info


def _plan_lines(plan: list[dict[str, Any]]) -> Iterator[str]:
    def block(title: str, text: str) -> Iterator[str]:
        yield printable(title)
        yield from (f"    {printable(line.expandtabs())}".rstrip() for line in text.rstrip("\n").split("\n"))

    for each in plan:
        yield f"Submission {each['id']}, of {len(each['jobs'])} job(s)"
        yield from block("  Command:", each["command"])
        if each["script"]:
            yield from block("  Script:", each["script"])
        for name, text in each["jobs"].items():
            yield from block(f"  Job {name}:", text)
        if each["verdict"] is not None:
            word = {True: "The scheduler would take it", False: "The scheduler would refuse it", None: "Not tested"}
            yield from block(f"  {word[each['accepted']]}:", each["verdict"])
        yield ""
    yield "Nothing was submitted."
