"""The commands of OpenPBS and PBS Professional, and where they differ, Torque's."""

import re
from collections.abc import Sequence
from typing import ClassVar

from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.model.slots import format_ranges
from airflow_hpc_provider._core.schedulers.batch import short_options
from airflow_hpc_provider._core.schedulers.batch.dialect import Dialect
from airflow_hpc_provider._core.schedulers.batch.scheduler import BatchScheduler
from airflow_hpc_provider._core.schedulers.batch.short_options import Options
from airflow_hpc_provider._core.schedulers.batch.terms import Launch, Query, Row, Submit, Target, Ticket
from airflow_hpc_provider._core.schedulers.pbs import options, replies
from airflow_hpc_provider._core.schedulers.pbs.settings import PbsSettings
from airflow_hpc_provider._core.schedulers.pbs.site import PbsSite
from airflow_hpc_provider._core.schedulers.refusals import Refusal
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote

_DEFAULT_ARRAY_LIMIT = 10000
_KILLED = "PBS: job killed:"

# Only a line that is an id and nothing else counts, and only if there is one such line. qsub exits with the low
# byte of its error's number, which could pass for death by a signal.
_SUBMIT = """hpc_said=$({qsub} 2>&1); hpc_code=$?; printf '%s\\n' "$hpc_said"
hpc_id=$(grep -E '^[0-9]+(\\[\\])?{server}$' <<<"$hpc_said")
[[ $hpc_code != 0 || -z $hpc_id || $hpc_id = *$'\\n'* ]] || echo "PBS took <${{hpc_id%%{suffix}*}}>"
(exit $((hpc_code == 127 ? 127 : hpc_code > 0)))"""

# PBS deletes a job that waits for one which it has forgotten.
_AFTER = """hpc_after=; for hpc_id in {ids}; do
    {qstat} "$hpc_id" >/dev/null 2>&1; case $? in 153 | 35) ;; *) hpc_after+=,{kind}:$hpc_id ;; esac
done; hpc_depend={own}$hpc_after; hpc_depend=${{hpc_depend#,}}
"""

# An empty queue prints nothing, so other text is followed by a question that tells a banner from an outage.
_LIST = """hpc_said=$(set -o pipefail; TZ=UTC0 {qstat} {words} </dev/null | LC_ALL=C {filter}); hpc_code=$?
printf '%s\\n' "$hpc_said"
[[ $hpc_code != 0 || -z $hpc_said || $hpc_said = *'Job Id: '* ]] || {qstat} -B -f </dev/null | grep '^Server: '
(exit $hpc_code)"""
# These answer qstat -f -w -u with a table.
_OLD_RELEASE = "pbs_version.=.(PBSPro_)?1[0-7][.]"
_TOO_OLD = "qsub: this PBS is too old to list jobs in full. Release 18.1 or later is needed."


class PbsDialect(Dialect):
    title = "PBS"
    launcher = "pbsdsh"
    programs = ("qsub", "qstat", "qdel", "qalter", "qhold", "qrls", "qselect")
    accepted = r"PBS took <([0-9]+(\[\])?)>"
    array_identity = '"${PBS_JOBID%%[.[]*}" "$hpc_part"'
    lone_identity = '"${PBS_JOBID%%[.[]*}${hpc_part:+[]}" 1 0 "$hpc_part" "$hpc_parts"'
    logged: ClassVar = {
        f"{_KILLED} p?v?mem |(?i:cgroup mem(?:sw|ory)? limit exceeded)": "out_of_memory",
        f"{_KILLED} (?:walltime|p?cput) ": "timeout",
        f"{_KILLED} node ": "node_failure",
    }
    element_id = "{id}[{element}]"
    # PBS cannot wait for a subjob.
    dependencies = ("job",)

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        settings = endpoint.settings(PbsSettings)
        self._torque, self.submit_tries = settings.torque, settings.submit_tries
        self.refusals = {
            "Set torque to|is too old": Refusal.FINAL,
            r"Array job exceeds|(?i:array size too large)": Refusal.ARRAY_SIZE,
            r"would exceed.*\buser\b|Maximum number of jobs .*for user": Refusal.OWN_CAP,
            r"End of File|Premature end|Error \(\d+\) submitting|Communication failure": Refusal.UNCLEAR,
            **settings.refusals(full="would exceed|Maximum number of jobs", final="qsub: |usage:|command not found"),
        }
        self.site = PbsSite(self.program, self.queue([]).command, torque=self._torque)

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind != "function" and b"#PBS" in payload.text:
            job.header = options.SYNTAX.header(payload.text) or None
        if job.header or job.request.options or "@" in (job.request.queue or ""):
            job.request = options.admit(job.request, job.header, torque=self._torque)

    def version(self) -> str:
        qstat = self.program("qstat")
        return (
            f"{self._right_kind()}hpc_said=$({qstat} -B -f </dev/null) || exit\n"
            """sed -n 's/^ *pbs_version = /version /p' <<<"$hpc_said" | grep . || ! echo "$hpc_said" >&2"""
        )

    def submit(self, launch: Launch) -> Submit:
        ticket, torque, throttle = launch.ticket, self._torque, launch.ticket.submission.throttle
        given = options.merged(launch.request, launch.first_request, launch.header, torque=torque)
        stem = re.sub(r"[^\w.+-]", "_", (launch.job and launch.job.script_name) or launch.name, flags=re.ASCII)
        name = given.setdefault("-N", [stem if stem[0].isalpha() else f"job{stem}"])[0]
        given["-v"] = [",".join([*given.get("-v", []), f"{replies.LABEL}={ticket.submission.label}"])]
        parts = options.parts(given)
        index = ("$PBS_ARRAYID" if torque else "$PBS_ARRAY_INDEX") if parts or ticket.is_array else ""
        # A job that this one submits with -V must not pass for its twin.
        head = ["#!/bin/bash", f"unset {replies.LABEL}; hpc_part={index} hpc_parts={parts or 1}"]
        logs = [_path(path) for option in ("-o", "-e") for path in given.get(option, [])]
        if launch.job:
            head += self._script_lines(given, name)
        else:
            # From the stage folder, where qsub runs, since it would take a colon in that folder's path for a host's.
            element = "^array_index^" if ticket.is_array and not torque else "torque" if ticket.is_array else 1
            given |= {"-o": [layout.scheduler_log(ticket.submission.token, element)], "-j": ["oe"]}
        if ticket.is_array:
            limit = "" if throttle is None else f"%{throttle or 1}"
            given |= {"-t" if torque else "-J": [f"1-{launch.count}{limit}"]} | ({} if torque else {"-r": ["y"]})
            if torque:
                head.append(f'ln -sfn "torque.log-$hpc_part" {quote(ticket.folder)}/"$hpc_part.log"')
        if throttle == 0:
            given["-h"] = []
        before, depend = self._after(launch, given)
        qsub = f"{self.program('qsub')} {join(short_options.words(given))}{depend} {quote(launch.script)}"
        # Torque can be told to leave the server's name out.
        server = r"(\.[A-Za-z0-9._-]+)" + "?" * torque
        command = _SUBMIT.format(qsub=qsub, server=server, suffix="[.[]" if ticket.is_array else ".")
        return Submit(self._right_kind() + before + command, head, logs)

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        return self._listing('-u "$(id -un)"', tickets)

    def cancel(self, targets: Sequence[Target]) -> str:
        qdel, whole, lines = self.program("qdel"), [], []
        for ticket, job, some in targets:
            if some is None or not ticket.is_array:
                whole.append(_address(ticket, job))
            elif self._torque:
                lines.append(f"{qdel} -t {format_ranges(some)} {quote(_address(ticket, job))}")
            else:
                whole += [f"{job}[{span}]" for span in format_ranges(some).split(",")]
        return "\n".join([*lines, f"{qdel} {join(whole)}" if whole else ":"])

    def arrays(self) -> Query[int]:
        return Query(f"{self.program('qstat')} -B -f </dev/null", _array_limit)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None]:
        # Torque has none but its queue, which keeps ended jobs for a while. To it, -x means XML.
        ids = join(dict.fromkeys(_address(ticket, ticket.id) for ticket in tickets))
        return _unless_no_history(self._listing(ids if self._torque else f"-x {ids}", tickets))

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None] | None:
        return None if past and self._torque else _unless_no_history(self._listing(f"{'-x ' * past}{join(jobs)}", ()))

    def split_id(self, text: str) -> tuple[str, int | None] | None:
        match = re.fullmatch(r"([0-9]{1,12})(\[([0-9]*)\])?(?:\.[A-Za-z][\w.-]*)?", text)
        return (match[1] + "[]" * bool(match[2]), int(match[3]) if match[3] else None) if match else None

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        job, steps = quote(_address(ticket, ticket.id)), []
        if throttle == 0:
            steps.append(f"{self.program('qhold')} {job}")
        elif ticket.is_array:
            option = "-t %" if self._torque else "-W max_run_subjobs="
            steps.append(f"{self.program('qalter')} {option}{throttle or len(ticket.submission.slots)} {job}")
        if throttle != 0 and ticket.submission.throttle == 0:
            steps.append(f"{self.program('qrls')} {job}")
        return " && ".join(f"{{ {step} || [[ $? =~ ^(153|35)$ ]]; }}" for step in steps) or ":"

    def _listing(self, words: str, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        # Without -w, PBS answers -u with a table.
        words = f"-f -t {words}" if self._torque else f"-f -w -t {words}"
        arrays = {ticket.submission.label for ticket in tickets if ticket.is_array}
        return Query(
            _LIST.format(qstat=self.program("qstat"), words=words, filter=replies.FILTER),
            lambda reply: replies.rows(reply, arrays, torque=self._torque),
        )

    def _right_kind(self) -> str:
        """Each kind takes some of the other's options, in another meaning. An old PBS's listing would look empty."""
        sign, kind = ("pbs_version", "is not") if self._torque else ("Version:", "is")
        remedy = f"qsub: this {kind} Torque. Set torque to {str(not self._torque).lower()} in the connection."
        return (
            f"hpc_kind=$'\\n'$({self.program('qstat')} --version 2>&1 </dev/null)\n"
            f"[[ $hpc_kind != *$'\\n'{sign}* ]] || {{ echo {quote(remedy)} >&2; exit 1; }}\n"
            f"[[ ! $hpc_kind =~ {_OLD_RELEASE} ]] || {{ echo {quote(_TOO_OLD)} >&2; exit 1; }}\n"
        )

    def _after(self, launch: Launch, given: Options) -> tuple[str, str]:
        """Lines for before qsub, and its words. A script's own dependencies move from ``given`` into those."""
        if not launch.after:
            return "", ""
        attributes = given.pop("-W", [])
        own = "".join(each.removeprefix("depend=") for each in attributes if each.startswith("depend="))
        if others := [each for each in attributes if not each.startswith("depend=")]:
            given["-W"] = others
        # Torque has a word of its own for an array.
        kind = "afterany$([[ $hpc_id != *] ]] || echo array)" if self._torque else "afterany"
        lines = _AFTER.format(ids=join(launch.after), qstat=self.program("qstat"), kind=kind, own=quote(own))
        return lines, ' ${hpc_depend:+-W "depend=$hpc_depend"}'

    def _script_lines(self, given: Options, name: str) -> list[str]:
        """Go to the job's folder, and tell the wrapper where PBS will put the output that it spools."""
        lines = [] if given.keys() & {"-d", "-w"} else ['cd "$PBS_O_WORKDIR" || exit']
        part = "${hpc_part:+-$hpc_part}" if self._torque else "${hpc_part:+.$hpc_part}"
        joined = {"oe": "o", "eo": "e"}.get(given.get("-j", [""])[0])
        for variable, own in (("hpc_stdout", "o"), ("hpc_stderr", "e")):
            stream = joined or own
            if stream in given.get("-k", [""])[0]:
                continue
            usual = f'{quote(name)}.{stream}"${{PBS_JOBID%%[.[]*}}{part}"'
            inside = usual if self._torque else f'"$PBS_JOBID".{"OU" if stream == "o" else "ER"}'
            path = quote(_path(given.get(f"-{stream}", [""])[0]))
            lines.append(f"hpc_log={path}; hpc_log=${{hpc_log//^array_index^/$hpc_part}}")
            if self._torque:
                lines.append("hpc_log=${hpc_log//'$PBS_JOBID'/$PBS_JOBID}")
            lines += [
                "[[ $hpc_log = /* ]] || hpc_log=$PBS_O_WORKDIR/$hpc_log",
                f'if [ -d "$hpc_log" ]; then hpc_log+=/{inside if f"-{stream}" in given else usual}',
                f"else hpc_log+={part if self._torque else ''}; fi; export {variable}=$hpc_log",
            ]
        return lines


class PbsScheduler(BatchScheduler):
    dialect_class = PbsDialect

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.throttles = endpoint.settings(PbsSettings).throttles


def _unless_no_history(listing: Query[list[Row]]) -> Query[list[Row] | None]:
    """Reads as None where the server keeps no ended jobs."""
    command, read = listing
    return Query(command, lambda reply: None if "not configured to maintain" in reply.err else read(reply))


def _address(ticket: Ticket, job: str) -> str:
    return f"{job}[]" if ticket.is_array else job


def _path(text: str) -> str:
    """Without the host that may begin it."""
    return re.sub(r"^[\w.-]+:", "", text)


def _array_limit(reply: Reply) -> int:
    limit = re.search(r"max_(?:job_)?array_size = (\d+)", reply.text)
    return max(int(limit[1]), 1) if limit else _DEFAULT_ARRAY_LIMIT
