"""Slurm's commands."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.directives import as_text
from airflow_hpc_provider._core.schedulers.batch.settings import SlurmSettings
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusal, RefusalTable
from airflow_hpc_provider._core.schedulers.slurm import options, replies
from airflow_hpc_provider._core.schedulers.slurm.commands import Commands
from airflow_hpc_provider._core.schedulers.slurm.replies import QUEUE_OPTIONS
from airflow_hpc_provider._core.schedulers.slurm.site import SlurmSite
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

DEFAULT_ARRAY_LIMIT = 1000
#: Asking for GPUs in ``resources`` outranks these too.
GPU_VARIABLES = ("SBATCH_GRES", "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE")
#: Slurm complains of elements that have ended, having changed all the others.
HARMLESS = re.compile("already finished|already completing|no longer pending|Invalid job id")
_STOPPED = r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ DUE TO"


class SlurmDialect(Dialect):
    title = "Slurm"
    launcher = "srun"
    programs = ("sbatch", "squeue", "scancel", "sacct", "scontrol", "sinfo")
    # Not --parsable: a bare number could be anything that a site's wrapper prints.
    accepted = "Submitted batch job ([0-9]+)"
    array_identity = '"$SLURM_ARRAY_JOB_ID" "$SLURM_ARRAY_TASK_ID" "${SLURM_RESTART_COUNT:-0}"'
    lone_identity = (
        '"${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" 1 "${SLURM_RESTART_COUNT:-0}" '
        '"${SLURM_ARRAY_TASK_ID:-}" "${SLURM_ARRAY_TASK_COUNT:-1}"'
    )
    refusals: RefusalTable = {  # noqa: RUF012 - only ever read
        r"GrpSubmitJob|MaxSubmitJobsPerAccount|MaxJobCount|temporarily un(?:able|available)": Refusal.FULL,
        r"MaxSubmitJob|^(?!.*\b(?:QOS|Assoc)(?:Max|Min|Grp)).*job submit limit": Refusal.OWN_CAP,
        r"Invalid job array specification": Refusal.ARRAY_SIZE,
        replies.OUT_OF_REACH: Refusal.UNCLEAR,
        r".": Refusal.FINAL,
    }
    array_limit = "limit on arrays (MaxArraySize)"
    dependencies = ("job", "element", "each", "array")
    has_test_mode = avoids_nodes = True
    on_each_node = (
        "srun --nodes=$SLURM_JOB_NUM_NODES --ntasks=$SLURM_JOB_NUM_NODES --ntasks-per-node=1 "
        "--cpus-per-task=$SLURM_CPUS_PER_TASK --mem=0 --overlap --export=ALL --mpi=none --wait=0 --kill-on-bad-exit=1"
    )
    logged: ClassVar = {
        r"error: .*(?:xceeded (?:job |step )?memory limit|oom[-_]kill event)": "out_of_memory",
        f"{_STOPPED} TIME LIMIT": "timeout",
        f"{_STOPPED} PREEMPTION": "preempted",
        f"{_STOPPED} NODE FAILURE": "node_failure",
    }

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        commands = Commands(self.program, endpoint.settings(SlurmSettings).cluster)
        self._run, self.site = commands.run, SlurmSite(commands)

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind == "script" or (payload.kind == "command" and b"#SBATCH" in payload.text):
            header = options.SYNTAX.header(payload.text)
            job.header = header if header or payload.kind == "script" else None
        if job.header or job.request.options:
            job.header, job.request = options.admit(job.header, job.request)

    def may_wait(self, job: FrozenJob, throttle: int | None) -> bool:
        return options.settings(job.header, job.request).keys().isdisjoint({"dependency", "kill-on-invalid-dep"})

    def version(self) -> str:
        return f"{self.program('sbatch')} --version && {self.program('squeue')} --me --noheader >/dev/null"

    def submit(self, launch: Launch) -> Submit:
        ticket, own = launch.ticket, options.settings(launch.header, launch.request)
        throttle, words = ticket.submission.throttle, list(options.arguments(launch.header, launch.request))
        name = own.get("job-name") or (launch.job and launch.job.script_name) or launch.name
        if "job-name" not in own:
            words.append(f"--job-name={name}")
        if "\\" in ticket.folder and not launch.job:
            raise InvalidStage(f"Slurm cannot write logs to {ticket.folder}. Set a work_dir with no backslash.")
        if not launch.job:
            log = f"{ticket.folder.replace('%', '%%')}/{'%a' if ticket.is_array else 1}.log"
            words += [f"--output={log}", f"--error={log}"]
        if ticket.is_array:
            words.append(f"--array=1-{launch.count}{f'%{throttle}' if throttle else ''}")
        if throttle == 0:
            words.append("--hold")
        if avoid := ticket.submission.avoid:
            words.append(f"--exclude={','.join([*filter(None, [own.get('exclude')]), *avoid])}")
            with BatchNotes.editing(ticket.submission) as notes:
                notes.excluded = own.get("exclude", "")
        if launch.test:
            words.append("--test-only")
        if waits := [
            *(f"afterok:{each}" for each in launch.after),
            *(f"aftercorr:{each}" for each in launch.after_each),
        ]:
            words += [f"--dependency={','.join(waits)}", "--kill-on-invalid-dep=yes"]
        gpus = "" if launch.request.gpus is None else f"unset {join(GPU_VARIABLES)}; "
        clusters = ",".join(BatchNotes.of(ticket.submission).clusters)
        words = [word for word in words if not word.startswith("--clusters=")]
        return Submit(
            f"{gpus}{self._run('sbatch', clusters)} {join([*words, launch.script])}",
            head=["#!/bin/bash", *map(as_text, launch.header)],
            logs=[
                posixpath.join(own.get("chdir", ""), own.get(key, "").replace("%x", name))
                for key in ("output", "error")
            ],
            name=name if launch.job else None,
            words=words,
        )

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        # In a federation, --federation would show only the home cluster's copy of a job that runs on a sibling.
        cluster = tickets[0].cluster if tickets else ""
        return Query(
            f"{self._run('squeue', cluster)} {'' if cluster else '--sibling'} {QUEUE_OPTIONS}", replies.queue_rows
        )

    def cancel(self, targets: Sequence[Target]) -> str:
        ids = defaultdict(list)
        for ticket, job, some in targets:
            ids[ticket.cluster].append(job if some is None else f"{job}_[{format_ranges(some)}]")
        return "\n".join(f"{self._run('scancel', cluster)} {join(jobs)}" for cluster, jobs in ids.items())

    def arrays(self) -> Query[int]:
        return Query(f"{self._run('scontrol')} show config", _array_limit)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None]:
        cluster, jobs = tickets[0].cluster, quote(",".join(ticket.id for ticket in tickets))
        where = f"{self._run('sacct', cluster)} {'' if cluster else '--federation'}"
        sacct = f"{where} --parsable2 --jobs={jobs} --format={replies.HISTORY_FIELDS}"
        # SubmitLine, which has the launcher's path, came with 21.08.
        return Query(
            f"{{ hpc_said=$({{ {sacct},SubmitLine; }} 2>&1 >&3); hpc_code=$?; }} 3>&1\n"
            f'if [[ $hpc_said = *SubmitLine* ]]; then {sacct}; else echo "$hpc_said" >&2; exit $hpc_code; fi',
            lambda reply: replies.history_rows(reply, tickets),
        )

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None]:
        if past:
            sacct = f"{self._run('sacct')} --parsable2 --jobs={','.join(jobs)} --format={replies.HISTORY_FIELDS}"
            return Query(sacct, lambda reply: replies.history_rows(reply, ()))
        # squeue exits 1 for one unknown id but 0 for several.
        squeue = f"{self._run('squeue')} {QUEUE_OPTIONS.removeprefix('--me ')} --jobs={','.join(jobs)}"
        return Query(squeue, lambda reply: [] if "Invalid job id specified" in reply.err else replies.queue_rows(reply))

    def stop_avoiding(self, ticket: Ticket) -> str:
        notes = BatchNotes.of(ticket.submission)
        update = ["update", f"JobId={ticket.id}", f"ExcNodeList={notes.excluded}"]
        return self._change("".join(notes.clusters[:1]), update)

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        update = ["update", f"JobId={ticket.id}", f"ArrayTaskThrottle={throttle or 0}"]
        steps = (update if step == "update" else [step, ticket.id] for step in throttle_steps(ticket, throttle))
        return " && ".join(self._change(ticket.cluster, step) for step in steps) or ":"

    def _change(self, cluster: str, words: Sequence[str]) -> str:
        """A call of scontrol that fails, and prints why, unless the complaint is harmless."""
        harmless = f'grep -qE {quote(HARMLESS.pattern)} <<<"$said"'
        return f'{{ said=$({self._run("scontrol", cluster)} {join(words)} 2>&1) || {harmless} || ! echo "$said"; }}'


def throttle_steps(ticket: Ticket, throttle: int | None) -> list[str]:
    """By scontrol's words for them."""
    if throttle == 0:
        return ["uhold"]
    return ["update"] * ticket.is_array + ["release"] * (ticket.submission.throttle == 0)


def _array_limit(reply: Reply) -> int:
    size = re.search(r"^MaxArraySize\s*=\s*(\d+)", reply.text, re.MULTILINE)
    if not size and replies.OUT_OF_REACH.search(reply.text):
        raise ClusterUnreachable(f"Slurm's controller does not answer: {reply.complaint}")
    # MaxArraySize bounds the highest index, and ours begin at 1.
    others = map(int, re.findall(r"max_array_tasks=(\d+)", reply.text))
    return max(min([int(size[1]) - 1 if size else DEFAULT_ARRAY_LIMIT, *others]), 1)
