"""The commands and their arguments. Airflow imports this for every command, so it imports little."""

import argparse
from typing import Any

from airflow_hpc_provider._airflow.compat.cli_arguments import ActionCommand, Arg, GroupCommand, lazy_load_command
from airflow_hpc_provider._core.model.outcomes import REASONS
from airflow_hpc_provider._core.model.units import parse_duration

_COMMANDS = "airflow_hpc_provider._airflow.cli.commands"
_EXIT_CODES = "Exits with 0 if all went well, 1 if something failed or could not be seen, and 2 for a wrong argument."


def _duration(text: str) -> int:
    try:
        return 0 if text.rstrip("smhd") == "0" else parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 on")
    return int(text)


def commands() -> list[Any]:
    shared = (
        Arg(("conn_id",), nargs="?", metavar="CONN_ID", help="The connection. By default, that of --scheduler"),
        Arg(("--scheduler",), help="What an ssh connection leads to, such as local (default: slurm)"),
        Arg(("-o", "--output"), choices=("table", "json"), default="table", help="The format (default: table)"),
        Arg(("--team",), help="With [core] multi_team: the team whose connection it is"),
    )
    inherited = Arg(
        ("--inherited",), action="store_true", help="Also the stages from before the database was moved here"
    )
    dag_id = Arg(("-d", "--dag-id"), help="Only this DAG's tasks")
    check = (
        Arg(
            ("--submit",),
            action="store_true",
            help="Also try a result, an exit code, a lookup and a cancel, with three jobs",
        ),
        Arg(("--job-defaults",), metavar="JSON", help='For the test jobs, as {"resources": {"queue": "debug"}}'),
        Arg(("--timeout",), type=_duration, default="10m", help="Cancel a test job after this long (default: 10m)"),
        Arg(("--save",), metavar="FILE", help="Save the exchanges with the cluster, with secrets removed"),
    )
    sweep = (
        dag_id,
        inherited,
        Arg(("--older-than",), type=_duration, default="30d", metavar="AGE", help="For folders (default: 30d)"),
        Arg(("-y", "--yes"), action="store_true", help="Cancel and remove. Without it, nothing is changed"),
    )
    connection = Arg(("conn_id",), metavar="CONN_ID", help="The connection; or -, for that of --scheduler")
    waiting = (
        *shared[1:],
        Arg(("--timeout",), type=_duration, help="Cancel the jobs that have not ended after this long, such as 2h"),
        Arg(("--ignore-errors",), action="store_true", help="Exit with 0 also if jobs fail or the timeout passes"),
    )
    run = (
        connection,
        Arg(("scripts",), nargs="+", metavar="SCRIPT", help="A script, or a glob"),
        *waiting,
        Arg(("--dry-run",), action="store_true", help="Show what would be submitted, and the scheduler's verdict"),
        Arg(("--fail-fast",), action="store_true", help="Cancel the other jobs when one fails"),
        Arg(("--detach",), action="store_true", help="Submit, and do not wait"),
        Arg(("--remote",), action="store_true", help="The scripts are on the cluster"),
        Arg(("--job-defaults",), metavar="JSON", help='For every job, as {"resources": {"queue": "debug"}}'),
        Arg(("--policy",), metavar="JSON", help='For the stage, as {"max_concurrent": 10}'),
    )
    stage_id = Arg(("stage_id",), metavar="STAGE_ID", help="As `run --detach` printed it")
    rerun = (
        *(Arg((name,), metavar=name.upper()) for name in ("dag_id", "run_id", "task_id")),
        Arg(("--map-index",), type=int, default=-1, help="For a mapped task"),
        Arg(("--jobs",), action="append", metavar="A,B", help="The names of the jobs"),
        Arg(("--failed",), action="store_true", help="Every job that did not complete"),
        shared[2],
    )
    formats = Arg(
        ("-o", "--output"), choices=("table", "json", "csv"), default="table", help="The format (default: table)"
    )
    stages = (
        shared[1],
        shared[3],
        dag_id,
        Arg(("-t", "--task-id"), help="Only this task"),
        Arg(("-r", "--run-id"), help="Only this run"),
        Arg(("--map-index",), type=int, help="Only this instance of a mapped task"),
        Arg(("--stage",), metavar="NAME_OR_ID", help="Only this stage, such as a hook's"),
    )
    results = (
        shared[0],
        *stages,
        Arg(("--name",), default="*", metavar="GLOB", help="Only the jobs with such a name"),
        Arg(("--status",), choices=sorted({"completed", "failed", *REASONS}), metavar="STATUS", help="Or a reason"),
        Arg(("--since",), type=_duration, metavar="AGE", help="Only the jobs that ended within this time, such as 7d"),
        Arg(("--limit",), type=_count, metavar="N", help="Only the newest N jobs"),
        formats,
    )
    logs = (
        connection,
        Arg(("job",), metavar="JOB", help="The job's name"),
        *stages,
        Arg(("--stderr",), action="store_true", help="Its standard error, and not its standard output"),
        Arg(("--attempt",), type=_count, metavar="N", help="By default, the last"),
        Arg(("--unmasked",), action="store_true", help="Print it as it is, with any secrets that it holds"),
    )
    usage = (
        Arg(("--since",), type=_duration, default="30d", metavar="AGE", help="How far back (default: 30d)"),
        Arg(("--by",), choices=("dag", "task", "account", "connection"), default="dag", help="(default: dag)"),
        formats,
    )
    actions = (
        ("check", "Test a connection: login, scheduler, accounting, limits and work folder", (*shared, *check)),
        ("jobs", "List this Airflow's live jobs on a cluster, and their tasks", (*shared, dag_id, inherited)),
        (
            "sweep",
            "List jobs whose task has ended, and old stage folders; with --yes, cancel and remove them",
            (*shared, *sweep),
        ),
        ("run", "Submit scripts and wait for them. Ctrl-C cancels them", run),
        ("wait", "Wait for the jobs of `run --detach`. Ctrl-C cancels them", (connection, stage_id, *waiting)),
        ("rerun", "Run some of a task's jobs again, with those that come after them, and keep the rest", rerun),
        ("results", "List past jobs on a cluster, with their objectives and files", results),
        ("logs", "Print a job's whole log", logs),
        ("usage", "Add up the core-hours and GPU-hours that tasks have asked for and used", usage),
    )
    subcommands = [
        ActionCommand(name, text, lazy_load_command(f"{_COMMANDS}.{name}"), arguments, epilog=_EXIT_CODES)
        for name, text, arguments in actions
    ]
    return [GroupCommand("hpc", "Check HPC clusters, and run, see and clean up the jobs on them", subcommands)]
