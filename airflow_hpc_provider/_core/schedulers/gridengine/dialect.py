"""Grid Engine's commands."""

import posixpath
import re
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.directives import as_text
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.terms import BatchNotes, Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.gridengine import options, replies
from airflow_hpc_provider._core.schedulers.gridengine.settings import GridEngineSettings
from airflow_hpc_provider._core.schedulers.gridengine.site import GridEngineSite
from airflow_hpc_provider._core.schedulers.refusals import Refusal, RefusalTable
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage

_DEFAULT_ARRAY_LIMIT = 75000
_DAY = 86400
# How long ago a job that a sensor asks for may have started.
_DAYS_BACK = 31
_OWN_ARRAY = (
    '[ "${SGE_TASK_ID:-undefined}" = undefined ] || '
    "hpc_task=$SGE_TASK_ID hpc_tasks=$(((SGE_TASK_LAST - SGE_TASK_FIRST) / SGE_TASK_STEPSIZE + 1))"
)
# From the listing, the jobs whose details are needed: ours that wait, and those that may be ours by another name.
_UNEXPLAINED = """
BEGIN { count = split(ENVIRON["hpc_ours"], words, " "); for (at = 1; at <= count; at++) ours[words[at]] }
$2 == "JB_job_number" { id = $3 }
$2 == "JB_name" { name = $3 }
$2 == "state" && (id in ours || name in ours || "*" in ours) && (name !~ /hpc-[0-9a-f]+$/ || $3 ~ /^qw|E/) &&
!seen[id]++ { printf "%s%s", comma, id; comma = "," }
"""
# The other details include the jobs' variables, which may be secrets.
_WANTED = f"<({replies.TAGS}|/detailed_job_info|/unknown_jobs)>"
_OUR_RECORDS = """
BEGIN { count = split(ENVIRON["hpc_ours"], words, " "); for (at = 1; at <= count; at++) ours[words[at]] }
/^==/ { keep = 0 }
$1 == "jobnumber" && $2 in ours { keep = 1; print "=" }
keep && $1 ~ /^(jobnumber|(pe_)?taskid|slots|failed|deleted_by|exit_status|ru_wallclock|cpu|.*max(rss|vmem)|category)$/
"""


class GridEngineDialect(Dialect):
    title = "Grid Engine"
    launcher = "qrsh"
    programs = ("qsub", "qstat", "qdel", "qacct", "qalter", "qconf")
    # Not -terse: a bare number could be anything that a site's wrapper prints.
    accepted = 'Your job[-ary]* ([0-9]+)[-.:0-9]* [(]".*"[)] has been submitted'
    array_identity = '"$JOB_ID" "$SGE_TASK_ID" "${RESTARTED:-0}"'
    lone_identity = '"$JOB_ID" 1 "${RESTARTED:-0}" "${hpc_task:-}" "${hpc_tasks:-1}"'
    refusals: RefusalTable = {  # noqa: RUF012 - only ever read
        r"jobs are allowed per user": Refusal.OWN_CAP,
        r"jobs are allowed per cluster": Refusal.FULL,
        r"job with more than \d+ tasks": Refusal.ARRAY_SIZE,
        replies.OUT_OF_REACH: Refusal.UNCLEAR,
        r".": Refusal.FINAL,
    }
    logged: ClassVar = {"airflow-hpc: the job was refused memory": "out_of_memory"}
    element_id = "{id}.{element}"
    tools = ("gridengine_job.sh",)
    dependencies = ("job", "each", "array")
    has_test_mode = avoids_nodes = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._settings = endpoint.settings(GridEngineSettings)
        self.site = GridEngineSite(self.program, self._settings, self.queue([]).command)

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind == "script":
            job.header = options.SYNTAX.header(payload.text)
        elif payload.kind == "command":
            # A command was not written for qsub, so its #$(line) is a comment.
            job.header = (
                tuple(line for line in options.SYNTAX.header(payload.text) if re.match(r"..\s*-", line)) or None
            )
        job.header, job.request = options.admit(job.header, job.request, self._settings)
        shell = options.settings(job.header, job.request).get("S", "sh")
        if posixpath.basename(shell) not in ("sh", "bash") and not payload.text.startswith(b"#!"):
            raise InvalidStage(f"Grid Engine's -S does not reach the script. Begin it with the line #!{shell}.")

    def may_wait(self, job: FrozenJob, throttle: int | None) -> bool:
        # Grid Engine overshoots -tc when an array's tasks become ready out of order.
        return throttle is None

    def version(self) -> str:
        qstat = self.program("qstat")
        return f'{qstat} -u "$(id -un)" -s z >/dev/null && {qstat} -help | sed -n 1p'

    def submit(self, launch: Launch) -> Submit:
        ticket, own = launch.ticket, options.settings(launch.header, launch.request)
        throttle, words = ticket.submission.throttle, ["-b", "n", "-sync", "n", "-S", "/bin/bash"]
        # A name cannot begin with a digit.
        usual = re.sub(r"[^\w.-]|^(?=\d)", "_", (launch.job and launch.job.script_name) or launch.name, flags=re.ASCII)
        words += [*([] if "N" in own else ["-N", usual]), *([] if "wd" in own else ["-cwd"])]
        if not launch.job:
            # From the stage folder, whose own path could hold a colon, a comma or a dollar.
            log = layout.scheduler_log(ticket.submission.token, "$TASK_ID" if ticket.is_array else 1)
            words += ["-j", "y", "-o", log]
        if ticket.is_array:
            words += ["-t", f"1-{launch.count}", *(["-tc", str(throttle)] if throttle else [])]
        if throttle == 0:
            words.append("-h")
        words += options.arguments(launch.header, launch.request, self._settings)
        for option, parents in (("hold_jid", launch.after), ("hold_jid_ad", launch.after_each)):
            words += [f"-{option}", ",".join(filter(None, [own.get(option), *parents]))] if parents else []
        if avoid := ticket.submission.avoid:
            words += options.avoiding(avoid, own)
        words += ["-w", "v"] * launch.test
        shell = "bash -l" if self._settings.login_shell and not launch.job else "bash"
        guard = f"{shell} {join([f'{ticket.tools}/{self.tools[0]}', ticket.folder])}"
        return Submit(
            f"{self.program('qsub')} {join([*words, launch.script])}",
            head=["#!/bin/bash", *map(as_text, launch.header), f'[ "$1" = guarded ] || exec {guard}', _OWN_ARRAY],
            logs=[posixpath.join(own.get("wd", ""), own[key]) for key in ("o", "e") if ":" not in own.get(key, ":")],
            name=own.get("N", usual) if launch.job or "N" in own else None,
        )

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        """One listing. Only ``qstat -j`` has a job's script and why it waits, so one more call may ask for those."""
        qstat, submissions = self.program("qstat"), [ticket.submission for ticket in tickets]
        ours = {each.native_id or "*" for each in submissions} | {BatchNotes.of(each).name for each in submissions}
        # The options are spelled out against the defaults in a user's .sge_qstat.
        return Query(
            f'hpc_listing=$({qstat} -xml -u "$(id -un)" -s prs) || {{ echo "$hpc_listing"; exit 1; }}\n'
            f"hpc_ids=$(hpc_ours={quote(' '.join(sorted(filter(None, ours))) or '*')} "
            f"awk -F '[<>]' {quote(_UNEXPLAINED)} <<<\"$hpc_listing\") || exit\n"
            f'echo "$hpc_listing"; [ -n "$hpc_ids" ] || exit 0; echo {replies.DETAILS}; set -o pipefail\n'
            f'{qstat} -xml -j "$hpc_ids" | LC_ALL=C grep -aE {quote(_WANTED)}',
            replies.queue_rows,
        )

    def cancel(self, targets: Sequence[Target]) -> str:
        ids = [
            f"{job}.{span}" if span else job
            for _, job, some in targets
            for span in ([""] if some is None else format_ranges(some).split(","))
        ]
        return f"{self.program('qdel')} {join(ids)}"

    def arrays(self) -> Query[int]:
        return Query(f"{self.program('qconf')} -sconf", _array_limit)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None]:
        # qacct takes one id at most, and reads its whole file each time. So it is asked once, for the user's jobs.
        days = int(time.time() - min(ticket.submission.submitted_at for ticket in tickets)) // _DAY + 2
        labels = {ticket.id: ticket.submission.label for ticket in tickets}
        return self._accounting(f'-o "$(id -un)" -d {days}', labels)

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None]:
        if past:
            return self._accounting(f"-d {_DAYS_BACK}", dict.fromkeys(jobs, ""))
        return Query(f"{self.program('qstat')} -xml -u '*' -s prs", replies.queue_rows)

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        words = ["-h", "u"] if throttle == 0 else ["-tc", str(throttle or 0)] if ticket.is_array else []
        if throttle != 0 and ticket.submission.throttle == 0:
            words += ["-h", "U"]
        qalter = f"{self.program('qalter')} {join([*words, ticket.id])}"
        return f'said=$({qalter} 2>&1) || [[ $said = *"does not exist"* ]] || ! echo "$said"' if words else ":"

    def _accounting(self, selection: str, labels: Mapping[str, str]) -> Query[list[Row] | None]:
        """The records that qacct's options in ``selection`` give, for the ids in ``labels``."""
        return Query(
            f"set -o pipefail; {self.program('qacct')} {selection} -j | "
            f"hpc_ours={quote(' '.join(labels))} awk {quote(_OUR_RECORDS)}",
            lambda reply: replies.history_rows(reply, labels),
        )


class GridEngineScheduler(BatchScheduler):
    dialect_class = GridEngineDialect


def _array_limit(reply: Reply) -> int:
    size = re.search(r"(?m)^max_aj_tasks +(\d+)", reply.text)
    if not size and replies.OUT_OF_REACH.search(reply.text):
        raise ClusterUnreachable(f"Grid Engine's master does not answer: {reply.complaint}")
    return (int(size[1]) if size else 0) or _DEFAULT_ARRAY_LIMIT
