"""HTCondor's commands. What it calls a cluster is our array, and its processes count from 0."""

import re
from collections.abc import Iterable, Sequence

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.htcondor import options, replies
from airflow_hpc_provider._core.schedulers.htcondor.replies import LABEL, SUBMITTED_ON_HOLD
from airflow_hpc_provider._core.schedulers.htcondor.settings import HTCondorSettings
from airflow_hpc_provider._core.schedulers.htcondor.site import HTCondorSite
from airflow_hpc_provider._core.schedulers.refusals import Refusal, RefusalTable
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import InvalidStage

_DEFAULT_ARRAY_LIMIT = 20000
_CLOCKS_DIFFER_BY = 3600
_NEVER_RELEASED_AFTER = 7 * 86400
_SENSED_FOR = 31 * 86400
# Nothing tells a job that only a bad node fits from one that waits for its turn, so the avoiding ends by itself.
_AVOIDS_FOR = 30 * 60
# A container's host name is not that of its machine.
_NAME_THE_NODE = r"""export hpc_machine=$(sed -n 's/^Machine = "\(.*\)"$/\1/p' "$_CONDOR_MACHINE_AD" 2>/dev/null)"""
_MINE = '"Owner == \\"$(id -un)\\""'


class HTCondorDialect(Dialect):
    title = "HTCondor"
    programs = (
        *("condor_submit", "condor_q", "condor_rm", "condor_release"),
        *("condor_history", "condor_status", "condor_config_val", "condor_version"),
    )
    accepted = "job[(]s[)] submitted to cluster ([0-9]+)"
    array_identity = lone_identity = '"$1" "$2"'
    refusals: RefusalTable = {  # noqa: RUF012 - only ever read
        # Not OWN_CAP: the schedd goes on counting an owner's jobs for a while after they have left the queue.
        r"MAX_JOBS_PER_OWNER|MAX_JOBS_SUBMITTED": Refusal.FULL,
        r"MAX_JOBS_PER_SUBMISSION": Refusal.ARRAY_SIZE,
        r"(?i)submit requirement|parse error": Refusal.FINAL,
        replies.OUT_OF_REACH: Refusal.UNCLEAR,
        r".": Refusal.FINAL,
    }
    tools = ("htcondor_parcel.sh", "sealed.sh")
    avoids_nodes = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.settings = endpoint.settings(HTCondorSettings)
        # A parcel's list of files is made from a stage folder that a dry run does not have.
        self.has_test_mode = self.settings.shared_folder
        self.site = HTCondorSite(self.program, self.settings.shared_folder)

    def admit(self, job: FrozenJob) -> None:
        options.admit(job.request)
        payload = job.definition
        if payload.kind == "script" and all(
            re.search(line, payload.text) for line in (rb"(?im)^\s*executable\s*=", rb"(?im)^\s*queue\b")
        ):
            raise InvalidStage(
                "The script is a submit description. Give its executable as the script, and its other commands in "
                "resources.options."
            )
        if job.working_dir and not self.settings.shared_folder:
            raise InvalidStage("With shared_folder false, a job works in its node's scratch. Remove working_dir.")

    def version(self) -> str:
        return f"{self.program('condor_q')} -totals >/dev/null && {self.program('condor_version')}"

    def submit(self, launch: Launch) -> Submit:
        # Paths start from the stage folder, whose own could hold what a submit description would expand.
        token, shared = launch.ticket.submission.token, self.settings.shared_folder
        parcel = f"bash {layout.revision_dir(launch.ticket.tools.rpartition('/')[2])}/htcondor_parcel.sh"
        log, login = layout.scheduler_log(token, "$INT(hpc_element)"), "-l " * (shared and self.settings.login_shell)
        lines = [
            "hpc_element = $(Process) + 1",
            "executable = /bin/bash",
            "transfer_executable = false",
            f"arguments = {login}{layout.launcher(token)} $(Cluster) $INT(hpc_element)",
            f"output = {log}",
            f"error = {log}",
            f"batch_name = {launch.name}",
            f'+{LABEL} = "{launch.ticket.submission.label}"',
        ]
        if shared:
            lines += ["should_transfer_files = NO", *options.commands(launch.request)]
            queue = f"queue {launch.count}"
            # A job starts with neither PATH nor HOME.
            prepare, head = "", "export PATH HOME=~"
        else:
            parcels = f"{layout.token_dir(token)}/parcels"
            lines += [
                "should_transfer_files = YES",
                "when_to_transfer_output = ON_EXIT",
                "preserve_relative_paths = true",
                "transfer_input_files = $(hpc_files)",
                "transfer_output_files = jobs, tokens",
                # A node cannot claim the token, so only the submission that has it is released.
                "hold = true",
                f"periodic_remove = HoldReasonCode =?= {SUBMITTED_ON_HOLD} && time() - QDate > {_NEVER_RELEASED_AFTER}",
                *options.commands(launch.request),
            ]
            queue = f"queue hpc_files from {parcels}"
            prepare = f"{parcel} list {token} >{parcels}.$$ && mv -f {parcels}.$$ {parcels} && "
            head = f'exec {parcel} run {token} "$2"'
        # It prints a dot for each job, which would crowd out an error.
        submit = self.program("condor_submit") + " -dry-run /dev/null -" * launch.test
        description = f"printf '%s\\n' {join(lines)}; {self._avoiding(launch)}echo {quote(queue)}"
        command = f"{{ {description}; }} | {submit} 2>&1 | tr -s ."
        return Submit(f"set -o pipefail; {prepare}{command}", head=["#!/bin/bash", _NAME_THE_NODE, head])

    def release(self, ids: Iterable[str]) -> str:
        """Leaves alone what has been held for any other reason since."""
        waiting = f"{_among(ids)} && {LABEL} =!= undefined && HoldReasonCode =?= {SUBMITTED_ON_HOLD}"
        return f"{self.program('condor_release')} -constraint {quote(waiting)}"

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        listing = f"-xml -attributes {replies.ATTRIBUTES} -constraint {_MINE}"
        return Query(f"{self.program('condor_q')} {listing}", replies.queue_rows)

    def cancel(self, targets: Sequence[Target]) -> str:
        ids = [
            each for _, job, some in targets for each in ([job] if some is None else (f"{job}.{at - 1}" for at in some))
        ]
        return f"printf '%s\\n' {join(ids)} | xargs {self.program('condor_rm')}"

    def arrays(self) -> Query[int]:
        return Query(
            f'echo "most=$({self.program("condor_config_val")} -schedd MAX_JOBS_PER_SUBMISSION)"', _array_limit
        )

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None]:
        # condor_history reads backwards, and without -since would go on through every old file.
        since = int(min(ticket.submission.submitted_at for ticket in tickets)) - _CLOCKS_DIFFER_BY
        words = ["-constraint", _among(ticket.id for ticket in tickets), "-since", f"EnteredCurrentStatus < {since}"]
        return Query(
            f"{self.program('condor_history')} -xml -attributes {replies.ATTRIBUTES} {join(words)}",
            replies.history_rows,
        )

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None]:
        listing = f"-xml -attributes {replies.ATTRIBUTES} -constraint {quote(_among(jobs))}"
        if past:
            since = quote(f"EnteredCurrentStatus < time() - {_SENSED_FOR}")
            return Query(f"{self.program('condor_history')} {listing} -since {since}", replies.history_rows)
        return Query(f"{self.program('condor_q')} -allusers {listing}", replies.queue_rows)

    def split_id(self, text: str) -> tuple[str, int | None] | None:
        match = re.fullmatch(r"([1-9][0-9]{0,9})(?:\.([0-9]+))?", text)
        return (match[1], int(match[2]) + 1 if match[2] else None) if match else None

    def _avoiding(self, launch: Launch) -> str:
        """Prints requirements that keep off the bad nodes, if the pool has another that the job's own allow."""
        if not (nodes := launch.ticket.submission.avoid):
            return ""
        own = options.requirements(launch.request)
        elsewhere = f'!stringListIMember(TARGET.Machine, "{",".join(nodes)}")'
        # condor_status reads the machine's attributes without TARGET, and the job's as undefined.
        fitting = re.sub(r"(?i)\bTARGET\.", "", f"({own}) =!= false && {elsewhere}")
        others = ["-limit", "1", "-af", "Machine", "-constraint", fitting]
        line = f"requirements = ({own}) && ({elsewhere} || time() - QDate > {_AVOIDS_FOR})"
        status = f"{self.program('condor_status')} {join(others)} 2>/dev/null"
        return f"""[ -z "$({status})" ] || printf '%s\\n' {quote(line)}; """


def _among(ids: Iterable[str]) -> str:
    return f"member(ClusterId, {{{','.join(ids)}}})"


def _array_limit(reply: Reply) -> int:
    size = re.search(r"(?m)^most=([1-9]\d*)$", reply.text)
    return int(size[1]) if size else _DEFAULT_ARRAY_LIMIT
