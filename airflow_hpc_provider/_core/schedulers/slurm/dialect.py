"""Slurm's commands."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint, Settings
from airflow_hpc_provider._core.model.slots import format_ranges, parse_ranges
from airflow_hpc_provider._core.schedulers.batch.dialect import NOT_TAKEN, Cap, Dialect, Launch, Row, Ticket
from airflow_hpc_provider._core.schedulers.batch.probe import Probe
from airflow_hpc_provider._core.schedulers.slurm import diagnosis, options, replies
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError

# A user's own defaults would filter or reshape the replies, and squeue cuts long lists of elements short.
_PLAIN = """unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}" "${!SINFO_@}"
export SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0
"""
_UNSET = "unset SBATCH_WAIT SBATCH_ARRAY_INX SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT"
_DEFAULT_ARRAY_LIMIT = 1000


class _Settings(Settings):
    cluster: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None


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

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._cluster = endpoint.settings(_Settings).cluster or ""
        # For what is asked about no job in particular.
        self._where = _on(self._cluster) or '${SBATCH_CLUSTERS:+"--clusters=${SBATCH_CLUSTERS%%,*}"}'

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind == "script" or (payload.kind == "command" and b"#SBATCH" in payload.text):
            header = options.directives(payload.text)
            job.header = header if header or payload.kind == "script" else None
        if job.header or job.request.options:
            job.header, job.request = options.admit(job.header, job.request)

    def version_command(self) -> str:
        return f"{self.program('sbatch')} --version && {self.program('squeue')} --me --noheader >/dev/null"

    def probes(self) -> Sequence[Probe]:
        return diagnosis.probes(self.program, self._where)

    def sample_command(self, script: str) -> str:
        # It is cancelled by name, in case the reply is lost. Should that fail too, Slurm drops it at its deadline.
        held = f"{self._where} --hold --time=1 --deadline=now+10minutes --output=/dev/null --job-name=$hpc_name"
        return (
            f"hpc_name=airflow-hpc-check-$$-$RANDOM; {_UNSET}; {self.program('sbatch')} {held} {script} >&2\n"
            f"hpc_code=$?; {self._squeue(self._where)}; hpc_listed=$?\n"
            f'{self.program("scancel")} {self._where} --user="$(id -un)" --name=$hpc_name >&2\n'
            f"exit $((hpc_code ? {NOT_TAKEN} : hpc_listed))"
        )

    def cluster_command(self) -> str:
        return 'echo "$SBATCH_CLUSTERS"'

    def clusters(self, job: FrozenJob, from_login: str) -> list[str]:
        """As for sbatch, the environment outranks a directive. The connection's stands in for the environment's."""
        given, own = (options.settings(header, job.request).get("clusters") for header in (None, job.header))
        named = given or (own and (from_login or own)) or self._cluster or from_login
        return [name for name in named.split(",") if name]

    def cluster_in_reply(self, text: str) -> str | None:
        named = re.search(rf"{self.accepted} on cluster (\S+)", text)
        return named and named[2]

    def limits_command(self) -> str:
        return f"{self.program('scontrol')} {self._where} show config"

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
        return {"name": _name(launch)} if launch.job else {}

    def submit_command(self, launch: Launch) -> str:
        submission, header = launch.ticket.submission, launch.header
        words = list(options.arguments(header, launch.request))
        if "job-name" not in options.settings(header, launch.request):
            words.append(f"--job-name={_name(launch)}")
        if clusters := submission.handle.get("clusters"):
            words.append(f"--clusters={','.join(clusters)}")
        if not launch.job:
            log = f"{launch.ticket.folder.replace('%', '%%')}/{'%a' if launch.ticket.is_array else 1}.log"
            words += [f"--output={log}", f"--error={log}"]
        if launch.ticket.is_array:
            words.append(f"--array=1-{launch.count}{f'%{submission.throttle}' if submission.throttle else ''}")
        if submission.throttle == 0:
            words.append("--hold")
        unset = _UNSET + " SBATCH_GRES SBATCH_GPUS SBATCH_GPUS_PER_NODE" * (launch.request.gpus is not None)
        return f"{unset}; {self.program('sbatch')} {join([*words, launch.script])}"

    def refusal(self, text: str) -> HpcError:
        return replies.refusal(text)

    def parts(self, job: FrozenJob) -> int:
        array = re.match(r"\d{1,7}(?:[,:-]\d{1,7})*", options.settings(job.header, job.request).get("array", ""))
        return max(len(set(parse_ranges(array[0]))), 1) if array else 1

    def caps_command(self, ticket: Ticket) -> str:
        return (
            f'id -un; {self.program("scontrol")} {_on(ticket.cluster)} show assoc_mgr users="$(id -un)" flags=assoc,qos'
        )

    def parse_caps(self, text: str, refusal: str) -> list[Cap]:
        return replies.caps(text, refusal)

    def queues_command(self) -> str:
        return f"{_PLAIN}{self.program('sinfo')} {self._where} --all --noheader --format=%R"

    def queue_command(self, tickets: Sequence[Ticket]) -> str:
        return self._squeue(_on(tickets[0].cluster) if tickets else "")

    def _squeue(self, where: str) -> str:
        # In a federation, --federation would show only the home cluster's copy of a job that runs on a sibling.
        fields = ",".join(f"{field}:|" for field in replies.QUEUE_FIELDS.split())
        return f"{_PLAIN}{self.program('squeue')} --me --all --states=all {where or '--sibling'} --Format='{fields}'"

    def parse_queue(self, reply: Reply) -> list[Row]:
        return replies.queue_rows(reply)

    def history_command(self, tickets: Sequence[Ticket]) -> str:
        jobs = ",".join(ticket.id for ticket in tickets)
        where = _on(tickets[0].cluster) or "--federation"
        sacct = (
            f"{self.program('sacct')} --parsable2 {where} {quote(f'--jobs={jobs}')} --format={replies.HISTORY_FIELDS}"
        )
        # SubmitLine, which has the launcher's path, came with 21.08.
        return (
            f"{_PLAIN}{{ hpc_said=$({sacct},SubmitLine 2>&1 >&3); hpc_code=$?; }} 3>&1\n"
            f'if [[ $hpc_said = *SubmitLine* ]]; then {sacct}; else echo "$hpc_said" >&2; exit $hpc_code; fi'
        )

    def parse_history(self, reply: Reply, tickets: Sequence[Ticket]) -> list[Row] | None:
        return replies.history_rows(reply, tickets)

    def reason_in_log(self, text: str) -> str | None:
        return replies.reason_in_log(text)

    def cancel_command(self, targets: Sequence[tuple[Ticket, str, Sequence[int] | None]]) -> str:
        ids = defaultdict(list)
        for ticket, job, some in targets:
            ids[ticket.cluster].append(job if some is None else f"{job}_[{format_ranges(some)}]")
        return _PLAIN + "\n".join(f"{self.program('scancel')} {_on(name)} {join(jobs)}" for name, jobs in ids.items())

    def throttle_command(self, ticket: Ticket, throttle: int | None) -> str:
        # scontrol complains of elements that have ended, having changed all the others.
        scontrol = f"{self.program('scontrol')} {_on(ticket.cluster)}"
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


def _on(cluster: str) -> str:
    return cluster and quote(f"--clusters={cluster}")


def _name(launch: Launch) -> str:
    own = options.settings(launch.header, launch.request).get("job-name")
    return own or (launch.job and launch.job.script_name) or launch.name
