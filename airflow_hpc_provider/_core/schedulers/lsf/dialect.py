"""LSF's commands."""

import posixpath
import re
import shlex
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
from airflow_hpc_provider._core.schedulers.lsf import family, options, replies
from airflow_hpc_provider._core.schedulers.lsf.settings import LsfSettings
from airflow_hpc_provider._core.schedulers.lsf.site import LsfSite
from airflow_hpc_provider._core.schedulers.refusals import Refusal
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider._core.transports.base import Reply
from airflow_hpc_provider._core.transports.shell import join, quote

_DEFAULT_ARRAY_LIMIT = 1000

# bsub fails with 255, which would pass for death by a signal.
_SUBMIT = "unset BSUB_QUIET; {bsub}; hpc_code=$?; (exit $((hpc_code == 255 ? 1 : hpc_code)))"

# bsub refuses to wait for a job that it has forgotten.
_AFTER = """hpc_after={own}; hpc_known=$({bjobs} -a -noheader -o jobid {numbers} 2>&1 </dev/null)
for hpc_id in {ids}; do
    [[ $hpc_known = *"Job <${{hpc_id%%[[]*}}> is not found"* ]] || hpc_after+="${{hpc_after:+ && }}ended($hpc_id)"
done
"""

# bhist reads the event logs, so it is asked only about the jobs that bjobs has forgotten, and not for long.
_HISTORY = """hpc_said=$({bjobs} 2>&1); hpc_code=$?; printf '%s\\n' "$hpc_said" {past}
hpc_gone=$(sed -n 's/.*Job <\\([0-9]*\\)> is not found.*/\\1/p' <<<"$hpc_said")
[ -z "$hpc_gone" ] || timeout 20 {bhist} -l -n 5 $hpc_gone </dev/null 2>/dev/null; exit $hpc_code"""


class LsfDialect(Dialect):
    title = "LSF"
    launcher = "blaunch"
    programs = ("bsub", "bjobs", "bkill", "bhist", "bmod", "bstop", "bresume", "bparams", "bqueues")
    accepted = "Job <([1-9][0-9]*)> is submitted"
    array_identity = '"$LSB_JOBID" "$LSB_JOBINDEX"'
    lone_identity = '"$LSB_JOBID" 1 0 "$hpc_part" "$hpc_parts"'
    logged: ClassVar = {f"(?m)^(?:{words})": reason for words, reason in replies.REASONS.items()}
    element_id = "{id}[{element}]"
    dependencies = ("job", "element", "each")
    avoids_nodes = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        settings = endpoint.settings(LsfSettings)
        self.submit_tries = settings.submit_tries
        self.refusals = {
            "Job array index too large": Refusal.ARRAY_SIZE,
            r"User <[^>]*>: Pending job (?:slot )?threshold": Refusal.OWN_CAP,
            # bsub says "Job not submitted" of these too, though it cannot know.
            "LSF library call|LSF is down|Internal library|XDR|End of file": Refusal.UNCLEAR,
            **settings.refusals(full="pending job (?:slot )?threshold", final="not submitted|usage:|command not found"),
        }
        self.site = LsfSite(self._run, self.queue([]).command)

    def admit(self, job: FrozenJob) -> None:
        payload = job.definition
        if payload.kind != "function" and b"BSUB" in payload.text:
            job.header = options.SYNTAX.header(payload.text) or None
        if job.header or job.request.options:
            job.request = options.admit(job.request, job.header)

    def version(self) -> str:
        return (
            f"{self._run('bqueues')} -w </dev/null | grep -q QUEUE_NAME || exit $((PIPESTATUS ? PIPESTATUS : 1))\n"
            f"{self.program('bjobs')} -V </dev/null 2>&1; exit 0"
        )

    def submit(self, launch: Launch) -> Submit:
        ticket, throttle = launch.ticket, launch.ticket.submission.throttle
        given = options.merged(launch.request, launch.first_request, launch.header)
        stem = re.sub(r"[^\w.+-]", "_", (launch.job and launch.job.script_name) or launch.name)
        name = given.setdefault("-J", [stem if stem[0].isalpha() else f"job{stem}"])[0]
        parts, logs = family.split_name(name)[2], []
        head = ["#!/bin/bash", f"unset LSB_NTRIES; hpc_part={'$LSB_JOBINDEX' if parts else ''} hpc_parts={parts or 1}"]
        # -m takes only LSF's own name for a host.
        head.append("export hpc_machine=${LSB_MCPU_HOSTS%% *}")
        if launch.job:
            logs = _logs(given, "%J_%I" if parts else "%J")
            head += [line for pair in zip(("out", "err"), logs, strict=True) for line in _log_lines(*pair)]
            logs = [posixpath.join(*given.get("-cwd", []), log) for log in logs]
        else:
            # A site may start jobs elsewhere than where bsub ran. But LSF would expand what is odd in a whole path.
            plain, element = re.fullmatch(r"[\w/.+-]+", ticket.folder), "%I" if ticket.is_array else 1
            relative = layout.scheduler_log(ticket.submission.token, element)
            given["-o"] = [f"{ticket.folder}/{element}.log" if plain else relative]
        if ticket.is_array:
            given["-J"] = [f"{name}[1-{launch.count}]{'' if throttle is None else f'%{throttle or 1}'}"]
        if throttle == 0:
            given["-H"] = []
        if avoid := ticket.submission.avoid:
            given["-m"] = [options.avoiding(avoid, " ".join(given.get("-m", [])))]
        before, wait = self._after(launch, given)
        # As a command, which bjobs shows and every site's wrapper passes on, and not on standard input.
        command = quote(f"bash {shlex.quote(launch.script)}")
        # With one try, bsub reports a full queue instead of sleeping until there is room.
        bsub = f"{self._run('bsub', tries=1)} {join(short_options.words(given))}{wait} {command}"
        return Submit(before + _SUBMIT.format(bsub=bsub), head, logs)

    def queue(self, tickets: Sequence[Ticket]) -> Query[list[Row]]:
        return Query(f"{self._run('bjobs')} -a -json -o {quote(replies.FIELDS)} </dev/null", replies.queue_rows)

    def cancel(self, targets: Sequence[Target]) -> str:
        words = []
        for ticket, job, some in targets:
            if family.ID.fullmatch(job):
                words.append(f"{job}[{format_ranges(some)}]" if some and ticket.is_array else job)
        return f"{self._run('bkill')} {join(words)} </dev/null" if words else ":"

    def arrays(self) -> Query[int]:
        return Query(f"{self._run('bparams')} -a </dev/null", _array_limit)

    def history(self, tickets: Sequence[Ticket]) -> Query[list[Row] | None] | None:
        ids = family.ids(tickets)
        return self.by_id(ids.split(), past=True) if ids else None

    def by_id(self, jobs: Sequence[str], *, past: bool) -> Query[list[Row] | None]:
        bjobs = f"{self.queue(()).command} {join(jobs)}"
        if past:
            command = _HISTORY.format(bjobs=bjobs, bhist=self.program("bhist"), past=replies.PAST)
            return Query(command, replies.history_rows)
        return Query(bjobs, replies.queue_rows)

    def throttle(self, ticket: Ticket, throttle: int | None) -> str:
        job, steps = quote(ticket.id), []
        if throttle == 0:
            # Given the whole array, bstop would also suspend the elements that run.
            waiting = f"{self._run('bjobs')} -p -noheader -o jobindex {job} 2>/dev/null | grep -xE ' *[0-9]+ *'"
            which = f'"{job}[$hpc_at]"' if ticket.is_array else job
            steps.append(f"for hpc_at in $({waiting}); do {self._run('bstop')} {which} || exit; done")
        elif ticket.is_array:
            steps.append(f"{self._run('bmod')} -J %{throttle or len(ticket.submission.slots)} {job}")
        if throttle != 0 and ticket.submission.throttle == 0:
            steps.append(f"{self._run('bresume')} {job}")
        # They complain of elements that have ended or run, having changed all the others.
        harmless = "grep -qE 'already finished|No matching job|has not been suspended|not suspended' <<<\"$said\""
        return " && ".join(f'{{ said=$({step} 2>&1) || {harmless} || ! echo "$said"; }}' for step in steps) or ":"

    def _run(self, name: str, tries: int = 2) -> str:
        """Left alone, LSF's commands wait for ever for a master that is down."""
        return f"LSB_NTRIES={tries} {self.program(name)}"

    def _after(self, launch: Launch, given: Options) -> tuple[str, str]:
        """Lines for before bsub, and its words. A script's own condition moves from ``given`` into those."""
        ids = [*launch.after, *(f"{array}[*]" for array in launch.after_each)]
        if not ids:
            return "", ""
        own = "".join(f"({condition})" for condition in given.pop("-w", []))
        numbers = join(dict.fromkeys(each.partition("[")[0] for each in ids))
        lines = _AFTER.format(own=quote(own), bjobs=self._run("bjobs"), numbers=numbers, ids=join(ids))
        return lines, ' ${hpc_after:+-w "$hpc_after"}'


class LsfScheduler(BatchScheduler):
    dialect_class = LsfDialect


def _logs(given: Options, usual: str) -> list[str]:
    """A script's output and error files. It is given some if it names none, or LSF would send them by mail."""
    if not given.keys() & {"-o", "-oo"}:
        given["-o"] = [f"{usual}.out"]
        if "-eo" not in given:
            given.setdefault("-e", [f"{usual}.err"])
    out = given.get("-oo") or given["-o"]
    return [out[0], (given.get("-eo") or given.get("-e") or out)[0]]


def _log_lines(stream: str, path: str) -> list[str]:
    """Tell the wrapper where LSF will put the output that it spools."""
    return [
        f"hpc_log={quote(path)}; hpc_log=${{hpc_log//'%J'/$LSB_JOBID}}; hpc_log=${{hpc_log//'%I'/$LSB_JOBINDEX}}",
        "[[ $hpc_log = /* ]] || hpc_log=$PWD/$hpc_log",
        f'[ ! -d "$hpc_log" ] || hpc_log+=/$LSB_JOBID.{stream}; export hpc_std{stream}=$hpc_log',
    ]


def _array_limit(reply: Reply) -> int:
    limit = re.search(r"\bMAX_JOB_ARRAY_SIZE = (\d+)", reply.text)
    return max(int(limit[1]), 1) if limit else _DEFAULT_ARRAY_LIMIT
