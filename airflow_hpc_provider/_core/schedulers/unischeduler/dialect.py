"""UniScheduler's commands."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.observations import Attempt, JobFiles
from airflow_hpc_provider._core.model.references import StageRef
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.batch import short_options
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.settings import UniSchedulerSettings
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.lsf import family
from airflow_hpc_provider._core.schedulers.unischeduler import options, replies
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote

_DEFAULT_ARRAY_LIMIT = 5000
_MINUTE = 60
# Before this version, an element is not told its index.
_ARRAYS_SINCE = (6, 2)
_FULL = r"(?:pend\w*|number of) jobs? .*(?:limit|threshold)|too many (?:pending )?jobs"
_FINAL = r"not submitted|illegal option|usage:|command not found|no such file"

# How "no jobs" is worded is not documented, but "Job <ID> is not found" is known. So a reply without a
# table is followed by a question about ids, which tells an empty queue from an outage.
_LIST = """unset JH_JJOBS_FORMAT
if hpc_table=$({jjobs} -a -w </dev/null 2>/dev/null) && [[ $'\\n'$hpc_table = *$'\\n'JOBID* ]]; then
    printf '%s\\n' "$hpc_table"
else
    set -- {ids}; echo {asked} "$@"
    {{ hpc_said=$({jjobs} -a -w "$@" </dev/null 2>&1 >&3); hpc_code=$?; }} 3>&1
    printf '\\n%s\\n' "$hpc_said"; (exit $hpc_code)
fi"""

# Only a lone "Job <ID>" from a jsub that succeeded is believed; otherwise the job is looked up by name.
# jsub fails with 255, which would pass for death by a signal.
_SUBMIT = """hpc_said=$({jsub} <{script} 2>&1); hpc_code=$?
case $hpc_code$hpc_said in 0*'Job <'*'Job <'* | [!0]*) hpc_said=${{hpc_said//Job </job <}} ;; esac
printf '%s\\n' "$hpc_said"; (exit $((hpc_code == 255 ? 1 : hpc_code)))"""


class UniSchedulerDialect(Dialect):
    title = "UniScheduler"
    programs = ("jsub", "jjobs", "jctrl", "jhist")
    accepted = "Job <([1-9][0-9]*)>"
    array_identity = '"$JH_JOBID" "$JH_ARRAY_JOBINDEX"'
    lone_identity = '"$JH_JOBID" 1 0 "$hpc_part" "$hpc_parts"'
    # LSF's words, in case the job's summary borrows them.
    logged: ClassVar = {"TERM_MEMLIMIT": "out_of_memory", "TERM_RUNLIMIT": "timeout", "TERM_PREEMPT": "preempted"}
    element_id = "{id}[{element}]"

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._settings = endpoint.settings(UniSchedulerSettings)
        self.refusals = self._settings.refusals(full=_FULL, final=_FINAL)
        self.submit_tries = self._settings.submit_tries

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind != "function" and (b"#JSUB" in payload.text or b"#BSUB" in payload.text):
            job.header = options.SYNTAX.header(payload.text) or None
        if template := self._settings.header_template:
            job.request = options.with_template(job.request, template)
        if job.header or job.request.options:
            job.request = options.admit(job.request, job.header)

    def version(self) -> str:
        jjobs = self.program("jjobs")
        return (
            f"hpc_said=$({jjobs} 1 </dev/null 2>&1)\n"
            "[[ $hpc_said = *JOBID* || $hpc_said = *'Job <1>'* ]] || { echo \"$hpc_said\" >&2; exit 1; }\n"
            f"{jjobs} -V </dev/null 2>&1; exit 0"
        )

    def submit(self, launch: Launch) -> Submit:
        settings, submission = self._settings, launch.ticket.submission
        given = options.merged(
            launch.request, launch.first_request, launch.header, gpus_per_host=settings.gpus_per_host
        )
        fallback = (launch.job and launch.job.script_name) or launch.stem
        name, array, parts = family.split_name(given.pop("-J", [fallback])[0])
        logs = [posixpath.join(*given.get("-cwd", []), *given.get(key, [""])) for key in ("-o", "-e")]
        if launch.job:
            files = "%J_%I" if array else "%J"
            given = ({} if "-o" in given else {"-o": [f"{files}.out"], "-e": [f"{files}.err"]}) | given
        else:
            array = f"[1-{launch.count}]" if launch.ticket.is_array else ""
            # From the stage folder, where jsub runs, since it would expand a % or $ in that folder's path.
            log = layout.scheduler_log(submission.token, "%I" if array else 1)
            given = {"-o": [log], "-e": [log]} | given
        # jjobs shows no description, so the token goes in the name. Which names a site takes is not documented.
        stem = "-".join(re.findall(r"[A-Za-z0-9_.]+", name))[:32]
        words = ["-J", f"{'' if stem[:1].isalpha() else 'job'}{stem}-{submission.label}{array}"]
        words += short_options.words(given)
        head = options.shell_lines(launch.request)
        if not (head and head[0].startswith("#!")):
            head.insert(0, "#!/bin/bash -l" if settings.login_shell else "#!/bin/bash")
        # Where an element is not told its index, anything that sets it apart will do.
        head.append(f"hpc_part={'${JH_ARRAY_JOBINDEX:-$$$RANDOM}' if parts else ''} hpc_parts={parts or 1}")
        command = _SUBMIT.format(jsub=f"{self.program('jsub')} {join(words)}", script=quote(launch.script))
        # Every failure is EXIT, so a job that ran out of time is told by how long it ran.
        return Submit(command, head, logs, walltime=int(given["-W"][0]) * _MINUTE if "-W" in given else None)

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        command = _LIST.format(jjobs=self.program("jjobs"), ids=family.ids(tickets) or 1, asked=replies.ASKED)
        return Query(
            command, lambda reply: replies.queue_rows(reply, self._settings.max_array_size or _DEFAULT_ARRAY_LIMIT)
        )

    def cancel(self, targets: Sequence[Target]) -> str:
        words = []
        for _, job, some in targets:
            if family.ID.fullmatch(job):
                words += [job] if some is None else [f"{job}[{span}]" for span in format_ranges(some).split(",")]
        return f"{self.program('jctrl')} kill {join(words)} </dev/null" if words else ":"

    def arrays(self) -> Query[int]:
        given = self._settings.max_array_size
        return Query(":", lambda _: given) if given else Query(f"{self.program('jjobs')} -V", _array_limit)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None] | None:
        ids = family.ids(tickets)
        return Query(f"{self.program('jhist')} -a -l -n 0 {ids} </dev/null", replies.history_rows) if ids else None

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None]:
        if past:
            jhist = f"{self.program('jhist')} -a -l -n 0 {join(jobs)} </dev/null"
            return Query(jhist, lambda reply: replies.history_rows(reply, replies.ANY_NAME))
        asking = f"echo {replies.ASKED} {join(jobs)}; {self.program('jjobs')} -a -w {join(jobs)} </dev/null 2>&1"
        return Query(f"unset JH_JJOBS_FORMAT; {asking}", lambda reply: replies.queue_rows(reply, 0, replies.ANY_NAME))


class UniSchedulerScheduler(BatchScheduler):
    dialect_class = UniSchedulerDialect

    async def add_usage(self, stage: StageRef, attempts: Sequence[Attempt], files: Mapping[int, JobFiles]) -> None:
        """``jhist`` searches every event log and gives no figures, so it is asked only for an unknown ending."""


def _array_limit(reply: Reply) -> int:
    version = re.search(r"(?:scheduler|version)\D{0,20}(\d+)\.(\d+)", reply.text, re.IGNORECASE)
    return _DEFAULT_ARRAY_LIMIT if version and (int(version[1]), int(version[2])) >= _ARRAYS_SINCE else 1
