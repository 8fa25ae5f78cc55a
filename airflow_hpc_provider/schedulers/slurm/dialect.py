"""Slurm's commands."""

import re
from collections.abc import Sequence
from typing import Any

from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.models.manifest import FrozenJob
from airflow_hpc_provider.models.slots import format_ranges
from airflow_hpc_provider.schedulers.batch.dialect import Dialect, Launch, Row, Ticket
from airflow_hpc_provider.schedulers.batch.probe import Probe
from airflow_hpc_provider.schedulers.slurm import diagnosis, options, replies
from airflow_hpc_provider.transports.base import Reply
from airflow_hpc_provider.transports.shell import join

# A user's own defaults would filter or reshape the replies, and squeue cuts long lists of elements short.
_PLAIN = """unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}" "${!SINFO_@}"
export SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0
"""
_DEFAULT_ARRAY_LIMIT = 1000


class SlurmDialect(Dialect):
    title = "Slurm"
    programs = ("sbatch", "squeue", "scancel", "sacct", "scontrol", "sinfo")
    # Not --parsable: a bare number could be anything that a site's wrapper prints.
    accepted = "Submitted batch job ([0-9]+)"
    array_identity = '"$SLURM_ARRAY_JOB_ID" "$SLURM_ARRAY_TASK_ID" "${SLURM_RESTART_COUNT:-0}"'
    lone_identity = (
        '"${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" 1 "${SLURM_RESTART_COUNT:-0}" '
        '"${SLURM_ARRAY_TASK_ID:-}" "${SLURM_ARRAY_TASK_COUNT:-1}"'
    )
    throttles = True

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        own = {}
        if payload.kind == "script" or (payload.kind == "command" and b"#SBATCH" in payload.text):
            header = options.without_rivals(options.directives(payload.text), job.request)
            if header or payload.kind == "script":
                job.header, own = header, options.settings(header)
                job.request = options.with_script_limits(job.request, own)
        if own or job.request.options:
            options.check(job.request, own, script=job.header is not None)

    def version_command(self) -> str:
        return f"{self.program('sbatch')} --version && {self.program('squeue')} --me --noheader >/dev/null"

    def probes(self) -> Sequence[Probe]:
        return diagnosis.probes(self.program)

    def limits_command(self) -> str:
        return f"{self.program('scontrol')} show config"

    def array_limit(self, text: str) -> int:
        size = re.search(r"^MaxArraySize\s*=\s*(\d+)", text, re.MULTILINE)
        if not size and replies.OUT_OF_REACH.search(text):
            raise ClusterUnreachable(f"Slurm's controller does not answer: {' '.join(text.split())[-300:]}")
        # MaxArraySize bounds the highest index, and ours begin at 1.
        limits = [int(size[1]) - 1 if size else _DEFAULT_ARRAY_LIMIT]
        limits += map(int, re.findall(r"max_array_tasks=(\d+)", text))
        return max(min(limits), 1)

    def launcher_head(self, launch: Launch) -> list[str]:
        lines = super().launcher_head(launch)
        return [line.encode("latin-1").decode(errors="surrogateescape") for line in lines]

    def notes(self, launch: Launch) -> dict[str, Any]:
        return {"name": _own(launch).get("job-name") or launch.job.script_name} if launch.job else {}

    def submit_command(self, launch: Launch) -> str:
        submission, own = launch.ticket.submission, _own(launch)
        words = list(options.arguments(launch.request))
        if launch.job:
            words.append(f"--comment={own.get('comment', '')} {submission.label}".replace("= ", "=", 1))
            if "job-name" not in own:
                words.append(f"--job-name={launch.job.script_name}")
        else:
            log = f"{launch.ticket.folder.replace('%', '%%')}/{'%a' if launch.ticket.is_array else 1}.log"
            words += [f"--job-name={launch.name}", f"--output={log}", f"--error={log}"]
        if launch.ticket.is_array:
            words.append(f"--array=1-{launch.count}{f'%{submission.throttle}' if submission.throttle else ''}")
        if submission.throttle == 0:
            words.append("--hold")
        unset = "unset SBATCH_WAIT SBATCH_ARRAY_INX SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT"
        return f"{unset}; {self.program('sbatch')} {join([*words, launch.script])}"

    def refusal(self, text: str) -> HpcError:
        return replies.refusal(text)

    def queues_command(self) -> str:
        return f"{_PLAIN}{self.program('sinfo')} --all --noheader --format=%R"

    def queue_command(self, tickets: Sequence[Ticket]) -> str:
        fields = ",".join(f"{field}:|" for field in replies.QUEUE_FIELDS.split())
        return f"{_PLAIN}{self.program('squeue')} --me --all --states=all --Format='{fields}'"

    def parse_queue(self, reply: Reply) -> list[Row]:
        return replies.queue_rows(reply)

    def history_command(self, tickets: Sequence[Ticket]) -> str:
        jobs = ",".join(ticket.id for ticket in tickets)
        words = ["--parsable2", f"--jobs={jobs}", f"--format={replies.HISTORY_FIELDS}"]
        return f"{_PLAIN}{self.program('sacct')} {join(words)}"

    def parse_history(self, reply: Reply, tickets: Sequence[Ticket]) -> list[Row] | None:
        return replies.history_rows(reply, tickets)

    def reason_in_log(self, text: str) -> str | None:
        return replies.reason_in_log(text)

    def cancel_command(self, targets: Sequence[tuple[Ticket, str, Sequence[int] | None]]) -> str:
        ids = [job if some is None else f"{job}_[{format_ranges(some)}]" for _, job, some in targets]
        return f"{_PLAIN}{self.program('scancel')} {join(ids)}"

    def throttle_command(self, ticket: Ticket, throttle: int | None) -> str:
        # scontrol complains of elements that have ended, having changed all the others.
        scontrol = self.program("scontrol")
        steps = []
        if throttle == 0:
            steps.append(["uhold", ticket.id])
        elif ticket.is_array:
            steps.append(["update", f"JobId={ticket.id}", f"ArrayTaskThrottle={throttle or 0}"])
        if throttle != 0 and ticket.submission.throttle == 0:
            steps.append(["release", ticket.id])
        harmless = "already finished|no longer pending|Invalid job id"
        commands = (
            f'{{ said=$({scontrol} {join(step)} 2>&1) || grep -qE \'{harmless}\' <<<"$said" || ! echo "$said" >&2; }}'
            for step in steps
        )
        return " && ".join(commands) or ":"


def _own(launch: Launch) -> dict[str, str]:
    """A script's settings, under those that its job's options override."""
    if launch.job is None:
        return {}
    given = (word.removeprefix("--").partition("=") for word in options.arguments(launch.request))
    return options.settings(launch.job.header or ()) | {key: value for key, _, value in given}
