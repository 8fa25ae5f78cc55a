"""Runs a command: one report on standard output, all else on standard error, and an exit code."""

import contextlib
import functools
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.cli import check as checking
from airflow_hpc_provider._airflow.cli import display, transcript
from airflow_hpc_provider._airflow.cli import logs as job_logs
from airflow_hpc_provider._airflow.cli import rerun as rerunning
from airflow_hpc_provider._airflow.cli import results as past
from airflow_hpc_provider._airflow.cli import run as running
from airflow_hpc_provider._airflow.cli import sweep as sweeping
from airflow_hpc_provider._airflow.cli import usage as using
from airflow_hpc_provider._airflow.cli.conformance import conformance
from airflow_hpc_provider._airflow.cli.display import Report
from airflow_hpc_provider._airflow.cli.survey import OwnStage, take_survey
from airflow_hpc_provider._airflow.cli.target import WrongArgument, for_team, hook_for, json_argument
from airflow_hpc_provider._airflow.compat import cli_process
from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.transports import exchanges
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook

_FAILED, _WRONG_ARGUMENT, _INTERRUPTED = 1, 2, 130


def check(args: Namespace) -> None:
    _run(args, _check, display.check_lines)


def jobs(args: Namespace) -> None:
    _run(args, _jobs, display.jobs_lines)


def sweep(args: Namespace) -> None:
    def hpc_sweep(args: Namespace) -> None:
        _run(args, _sweep, display.sweep_lines)

    (cli_process.audited(hpc_sweep) if args.yes else hpc_sweep)(args)


def run(args: Namespace) -> None:
    _run(args, running.run, running.lines)


def wait(args: Namespace) -> None:
    _run(args, running.wait, running.lines)


def usage(args: Namespace) -> None:
    _report(args, {}, lambda: using.usage(args), using.csv_lines if args.output == "csv" else using.table_lines)


def results(args: Namespace) -> None:
    _run(args, past.results, past.csv_lines if args.output == "csv" else past.table_lines)


def logs(args: Namespace) -> None:
    args.output = "text"
    sys.stdout.flush()
    with contextlib.suppress(BrokenPipeError), os.fdopen(os.dup(1), "wb") as out:
        _run(args, functools.partial(job_logs.logs, out), lambda _: iter(()))


def rerun(args: Namespace) -> None:
    def hpc_rerun(args: Namespace) -> None:
        _report(args, {}, lambda: rerunning.rerun(args), rerunning.lines)

    cli_process.audited(hpc_rerun)(args)


def _check(hook: BaseHpcHook, args: Namespace) -> Report:
    if args.job_defaults and not args.submit:
        raise WrongArgument("--job-defaults is for the test job. Add --submit.")
    job_defaults = json_argument("--job-defaults", args.job_defaults) or None
    if not args.save:
        return _findings(hook, args, job_defaults)
    with transcript.opened(args.save) as file, exchanges.recording() as recorded:
        report: Report = {}
        try:
            report = _findings(hook, args, job_defaults)
        finally:
            # Also when interrupted, since a check that hangs is worth a report.
            endpoint = endpoint_of(hook, hook.conn_id)
            transcript.save(file, {"scheduler": hook.conn_type, **report}, recorded, endpoint, job_defaults)
    return report


def _findings(hook: BaseHpcHook, args: Namespace, job_defaults: object) -> Report:
    findings = [*checking.diagnose(hook), checking.check_executor()]
    if args.submit and any(finding.status == "failed" for finding in findings):
        findings.append(Finding("test job", "skipped", "not submitted, since another check failed"))
    elif args.submit:
        findings += conformance(hook, job_defaults, args.timeout, logging.getLogger(__name__))
    return {"ok": all(each.status != "failed" for each in findings), "checks": [asdict(each) for each in findings]}


def _jobs(hook: BaseHpcHook, args: Namespace) -> Report:
    survey = take_survey(hook, args.dag_id, args.team, inherited=args.inherited)
    return {
        "ok": not survey.errors,
        "errors": survey.errors,
        "jobs": [job for stage in survey.stages for job in _job_entries(stage)],
        "left_alone": survey.left_alone,
    }


def _sweep(hook: BaseHpcHook, args: Namespace) -> Report:
    survey = take_survey(hook, args.dag_id, args.team, inherited=args.inherited)
    orphans, old = sweeping.orphans(survey.stages), sweeping.with_old_folders(survey.stages, args.older_than)
    cancelled = sweeping.cancel(hook._watcher, orphans) if args.yes else {}
    try:
        sweeping.remove_secrets(hook._watcher, survey.stages if args.yes else [])
        if args.yes:
            sweeping.evict(hook._watcher)
    except HpcError as error:
        survey.errors.append(str(error))
    removed = sweeping.remove(hook._watcher, old, cancelled) if args.yes else {}
    unused = []
    try:
        # They belong to no DAG.
        for each in [] if args.dag_id else sweeping.unused_environments(hook._watcher, survey.stages, args.older_than):
            done = sweeping.remove_environment(hook._watcher, each) if args.yes else sweeping.Outcome("none")
            unused.append({"path": each.path, "last_used": _moment(each.used_at), **done._asdict()})
            survey.errors += [str(done.detail)] if done.action == "failed" else []
    except HpcError as error:
        survey.errors.append(str(error))

    def outcome(outcomes: dict[str, sweeping.Outcome], stage: OwnStage) -> dict[str, Any]:
        return outcomes.get(stage.ledger.stage_id, sweeping.Outcome("none"))._asdict()

    return {
        "ok": not survey.errors and all(each.action != "failed" for each in (*cancelled.values(), *removed.values())),
        "errors": survey.errors,
        "dry_run": not args.yes,
        "jobs": [job | outcome(cancelled, stage) for stage in orphans for job in _job_entries(stage)],
        "folders": [_folder_entry(stage) | outcome(removed, stage) for stage in old],
        "environments": unused,
        "left_alone": survey.left_alone,
    }


def _stage_entry(stage: OwnStage) -> dict[str, Any]:
    return {
        **stage.task._asdict(),
        "task_state": "deleted" if stage.row is None else stage.row.state or "none",
        "stage_id": stage.ledger.stage_id,
        "stage_name": stage.ledger.stage_name,
    }


def _job_entries(stage: OwnStage) -> Iterator[dict[str, Any]]:
    for each in stage.live:
        job = {"native_id": each.native_id, "token": each.token, "counts": dict(each.counts), "note": each.note}
        yield job | _stage_entry(stage) | {"orphaned": stage.task_has_ended}


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _folder_entry(stage: OwnStage) -> dict[str, Any]:
    used = _moment(sweeping.last_used(stage) or 0)
    return {"path": stage.folder and stage.folder.path, "last_used": used} | _stage_entry(stage)


def _run(
    args: Namespace, work: Callable[[BaseHpcHook, Namespace], Report], lines: Callable[[Report], Iterator[str]]
) -> None:
    report: Report = {"conn_id": args.conn_id, "scheduler": args.scheduler}

    def with_hook() -> Report:
        with for_team(args.team):
            hook = hook_for(args.conn_id, args.scheduler)
            report.update(conn_id=hook.conn_id, scheduler=hook.conn_type)
            try:
                return work(hook, args)
            finally:
                hook._close()

    _report(args, report, with_hook, lines)


def _report(
    args: Namespace, report: Report, work: Callable[[], Report], lines: Callable[[Report], Iterator[str]]
) -> None:
    report.update(ok=False, errors=[])
    text: list[str] = []
    try:
        with _output_aside(), portal.sigterm_as_interrupt(), cli_process.as_server():
            report.update(work())
        text, code = list(lines(report)), 0 if report["ok"] else _FAILED
    except HpcError as error:
        report["errors"], code = [str(error)], _WRONG_ARGUMENT if isinstance(error, WrongArgument) else _FAILED
    except (KeyboardInterrupt, SystemExit) as error:
        outcome = f" {error}" if isinstance(error, running.Interrupted) else ""
        report["errors"], code = [f"Interrupted.{outcome}"], _INTERRUPTED
    for line in [json.dumps(report, indent=2)] if args.output == "json" else text:
        print(line)
    for message in report["errors"]:
        print(display.printable(message), file=sys.stderr)
    if code:
        raise SystemExit(code)


@contextlib.contextmanager
def _output_aside() -> Iterator[None]:
    """Airflow's loggers, secrets backends and vendors' clients all print to standard output."""
    stream = sys.stdout
    stream.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stream.flush()
        os.dup2(original, 1)
        os.close(original)
