"""UniScheduler's commands."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect, Launch, Row, Ticket
from airflow_hpc_provider._core.schedulers.refusals import Refusals
from airflow_hpc_provider._core.schedulers.unischeduler import options, replies
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.exceptions import HpcError

_DEFAULT_ARRAY_LIMIT = 5000
_MINUTE = 60
# Before this version, an element is not told its index.
_ARRAYS_SINCE = (6, 2)
# To jctrl, the id 0 means every job.
_ID = re.compile(r"[1-9][0-9]*")
_FULL = re.compile(r"(?:pend\w*|number of) jobs? .*(?:limit|threshold)|too many (?:pending )?jobs", re.IGNORECASE)
_FINAL = re.compile(r"not submitted|illegal option|usage:|command not found|no such file", re.IGNORECASE)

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


class _Settings(Refusals):
    max_array_size: PositiveInt | None = None
    gpus_per_host: bool = True
    login_shell: bool = True


class UniSchedulerDialect(Dialect):
    title = "UniScheduler"
    programs = ("jsub", "jjobs", "jctrl", "jhist")
    accepted = "Job <([1-9][0-9]*)>"
    array_identity = '"$JH_JOBID" "$JH_ARRAY_JOBINDEX"'
    lone_identity = '"$JH_JOBID" 1 0 "$hpc_part" "$hpc_parts"'

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._settings = endpoint.settings(_Settings)

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind != "function" and (b"#JSUB" in payload.text or b"#BSUB" in payload.text):
            # Directives in a legacy encoding are kept byte for byte, in a form that the manifest can hold.
            job.header = options.directives(payload.text.decode("latin-1")) or None
        if job.header or job.request.options:
            script = _script(job)
            options.check(job.request, script or None)
            job.request = options.with_script_limit(job.request, script)

    def version_command(self) -> str:
        jjobs = self.program("jjobs")
        return (
            f"hpc_said=$({jjobs} 1 </dev/null 2>&1)\n"
            "[[ $hpc_said = *JOBID* || $hpc_said = *'Job <1>'* ]] || { echo \"$hpc_said\" >&2; exit 1; }\n"
            f"{jjobs} -V </dev/null 2>&1; exit 0"
        )

    def limits_command(self) -> str:
        return ":" if self._settings.max_array_size else f"{self.program('jjobs')} -V"

    def array_limit(self, text: str) -> int:
        version = re.search(r"(?:scheduler|version)\D{0,20}(\d+)\.(\d+)", text, re.IGNORECASE)
        has_arrays = version is not None and (int(version[1]), int(version[2])) >= _ARRAYS_SINCE
        return self._settings.max_array_size or (_DEFAULT_ARRAY_LIMIT if has_arrays else 1)

    def launcher_head(self, launch: Launch) -> list[str]:
        lines = options.shell_lines(launch.request)
        shebang = "#!/bin/bash -l" if self._settings.login_shell else "#!/bin/bash"
        parts = options.split_name(self._options(launch).get("-J", [""])[0])[2]
        # Where an element is not told its index, anything that sets it apart will do.
        part = "${JH_ARRAY_JOBINDEX:-$$$RANDOM}" if parts else ""
        head = lines if lines and lines[0].startswith("#!") else [shebang, *lines]
        return [*head, f"hpc_part={part} hpc_parts={parts or 1}"]

    def notes(self, launch: Launch) -> dict[str, Any]:
        limit = self._options(launch).get("-W")
        return {"walltime": int(limit[0]) * _MINUTE} if limit else {}

    def submit_command(self, launch: Launch) -> str:
        given, submission = self._options(launch), launch.ticket.submission
        fallback = (launch.job and launch.job.script_name) or launch.stem
        name, array, _ = options.split_name(given.pop("-J", [fallback])[0])
        # jjobs shows no description, so the token goes in the name. Which names a site takes is not documented.
        stem = "-".join(re.findall(r"[A-Za-z0-9_.]+", name))[:32]
        stem = stem if stem[:1].isalpha() else f"job{stem}"
        if launch.job:
            files = "%J_%I" if array else "%J"
            given = ({} if "-o" in given else {"-o": [f"{files}.out"], "-e": [f"{files}.err"]}) | given
        else:
            array = f"[1-{launch.count}]" if launch.ticket.is_array else ""
            # From the stage folder, where jsub runs, since it would expand a % or $ in that folder's path.
            log = layout.scheduler_log(submission.token, "%I" if array else 1)
            given = {"-o": [log], "-e": [log]} | given
        words = ["-J", f"{stem}-{submission.label}{array}"]
        for option, values in given.items():
            words += [word for value in values for word in (option, value)] or [option]
        return _SUBMIT.format(jsub=f"{self.program('jsub')} {join(words)}", script=quote(launch.script))

    def refusal(self, text: str) -> HpcError:
        return self._settings.read(text, full=_FULL, final=_FINAL)

    def queue_command(self, tickets: Sequence[Ticket]) -> str:
        return _LIST.format(jjobs=self.program("jjobs"), ids=_ids(tickets) or 1, asked=replies.ASKED)

    def parse_queue(self, reply: Reply) -> list[Row]:
        return replies.queue_rows(reply, self._settings.max_array_size or _DEFAULT_ARRAY_LIMIT)

    def history_command(self, tickets: Sequence[Ticket]) -> str | None:
        # It searches every event log and gives no figures, so it is asked only for an ending that is not known.
        ids = _ids([ticket for ticket in tickets if ticket.submission.is_live])
        return f"{self.program('jhist')} -a -l -n 0 {ids} </dev/null" if ids else None

    def parse_history(self, reply: Reply, tickets: Sequence[Ticket]) -> list[Row]:
        return replies.history_rows(reply)

    def reason_in_log(self, text: str) -> str | None:
        return replies.reason_in_log(text)

    def cancel_command(self, targets: Sequence[tuple[Ticket, str, Sequence[int] | None]]) -> str:
        words = []
        for _, job, some in targets:
            if _ID.fullmatch(job):
                words += [job] if some is None else [f"{job}[{span}]" for span in format_ranges(some).split(",")]
        return f"{self.program('jctrl')} kill {join(words)} </dev/null" if words else ":"

    def element_id(self, native_id: str, element: int) -> str:
        return f"{native_id}[{element}]"

    def _options(self, launch: Launch) -> options.Options:
        return options.merged(launch.request, _script(launch.job), gpus_per_host=self._settings.gpus_per_host)


def _script(job: FrozenJob | None) -> tuple[str, ...]:
    return tuple(line.encode("latin-1").decode(errors="surrogateescape") for line in (job and job.header) or ())


def _ids(tickets: Sequence[Ticket]) -> str:
    return " ".join(dict.fromkeys(ticket.id for ticket in tickets if _ID.fullmatch(ticket.id)))
