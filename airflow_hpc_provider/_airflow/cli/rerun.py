"""``airflow hpc rerun``: leaves word for a task's next try, and clears the task."""

from argparse import Namespace
from collections.abc import Iterator

from airflow_hpc_provider._airflow.cli.display import Report, printable
from airflow_hpc_provider._airflow.cli.target import WrongArgument
from airflow_hpc_provider._airflow.compat import database
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.task import rerunning
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import load_ledger
from airflow_hpc_provider.exceptions import InvalidStage

_NAMED = 20


def rerun(args: Namespace) -> Report:
    if args.failed == bool(args.jobs):
        raise WrongArgument("Give either --jobs or --failed.")
    task = TaskKey(args.dag_id, args.run_id, args.task_id, args.map_index)
    title, row = task.title_with_run, database.task_rows([task]).get(task)
    if row is None:
        raise WrongArgument(f"There is no task {title}. Check the ids; a mapped task needs --map-index.")
    if row.state not in ENDED_STATES:
        raise WrongArgument(f"{title} is {row.state or 'about to run'}. Wait for its end, or mark it failed.")
    stores = [store for _, store in database.stores(task=task)]
    if len(stores) > 1:
        raise WrongArgument(f"{title} has run in a loop. Clear the pass that you mean, with reuse_completed=True.")
    if not stores or (ledger := load_ledger(stores[0])) is None:
        raise WrongArgument(f"{title} has no record of any jobs. Clear it instead.")
    logs = StageLogs(stores[0], ledger, read_only=True)
    rerunning.load(logs)
    try:
        # A name may itself hold a comma.
        names = [name for text in args.jobs or () for name in ([text] if text in logs.named else text.split(","))]
        return {"ok": True} | rerunning.rerun(task, logs, None if args.failed else names)
    except InvalidStage as error:
        raise WrongArgument(f"{title} cannot be run again so. {error}") from None


def lines(report: Report) -> Iterator[str]:
    names = report["jobs"] or []
    listed = f": {', '.join(names[:_NAMED])}{', ...' * (len(names) > _NAMED)}" if names else "."
    yield printable(f"Keeping {report['kept']} job(s), and running {report['count']} again{listed}")
    yield printable(f"Cleared: {', '.join(report['cleared'])}")
