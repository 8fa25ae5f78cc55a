"""A complete dialect to copy, for Task Spooler (tsp): a queue on one host, with no arrays and no history."""

import re
from collections.abc import Sequence

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Observation, unknown_state
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusal
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join
from airflow_hpc_provider.exceptions import ClusterUnreachable
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.operators.base import BaseHpcOperator
from airflow_hpc_provider.triggers.base import BaseHpcTrigger

ROW = re.compile(r"^(\d+) +(\w+) +\S+ +(-?\d+)?.*\[(hpc-\w+)\]", re.MULTILINE)
STATES = {"queued": "queued", "running": "running", "skipped": "cancelled", "finished": "exit_code"}


class SpoolerDialect(Dialect):
    title = "Task Spooler"
    programs = ("tsp",)
    accepted = "spooled as ([0-9]+)"
    array_identity = lone_identity = '"$id" 1'
    refusals = {"Wrong": Refusal.FINAL}
    bound_to_host = True

    def admit(self, job: FrozenJob) -> None:
        job.request.refuse(self.title, "nodes", "tasks_per_node", "gpus", "memory", "walltime")
        job.request.refuse(self.title, "queue", "account", "options")

    def version(self) -> str:
        return f"{self.program('tsp')} -V"

    def submit(self, launch: Launch) -> Submit:
        tsp = self.program("tsp")
        words = ["-L", launch.ticket.submission.label, "-N", str(launch.request.cpus or 1), "bash", launch.script]
        # tsp does not tell a job its id, so the job looks for the row that has its output file.
        find = f"""{tsp} -l | awk -v out="$out" '$3 == out {{ print $1 }}'"""
        head = ["out=$(readlink /proc/$$/fd/1)", f'until id=$({find}) && [ -n "$id" ]; do sleep 0.2; done']
        # A bare number could be anything that a wrapper prints, so only a whole reply counts as an id.
        return Submit(f'id=$({tsp} {join(words)}) && [[ $id =~ ^[0-9]+$ ]] && echo "spooled as $id"', head)

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        return Query(f"{self.program('tsp')} -l", read_queue)

    def cancel(self, targets: Sequence[Target]) -> str:
        tsp = self.program("tsp")
        return "\n".join(f"{tsp} -r {target.id} || {tsp} -k {target.id}" for target in targets)


def read_queue(reply: Reply) -> list[Row]:
    # Without the header, garbage would look like an empty queue.
    if reply.code or not re.search(r"^ID +State", reply.text, re.MULTILINE):
        raise (ClusterUnreachable if reply.code else UnreadableReply)(f"tsp -l failed: {reply.complaint}")
    rows = []
    for job, word, code, label in ROW.findall(reply.text):
        state = "completed" if (word, code) == ("finished", "0") else STATES.get(word)
        rows.append(Row(job, label, Observation(state) if state else unknown_state(word)))
    return rows


class SpoolerScheduler(BatchScheduler):
    dialect_class = SpoolerDialect


class SpoolerHook(BaseHpcHook):
    conn_type = "spooler"
    hook_name = "Task Spooler"
    default_conn_name = "spooler_default"
    scheduler_class = SpoolerScheduler


class SpoolerTrigger(BaseHpcTrigger):
    hook_class = SpoolerHook


class SpoolerOperator(BaseHpcOperator):
    hook_class = SpoolerHook
    trigger_class = SpoolerTrigger
