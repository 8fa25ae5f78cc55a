"""What LSF tells of its site, mostly for ``airflow hpc check``."""

import re
from collections.abc import Callable

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.schedulers.batch.site import NOT_TAKEN, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Query
from airflow_hpc_provider._core.schedulers.lsf import options
from airflow_hpc_provider._core.schedulers.lsf.family import split_name
from airflow_hpc_provider._core.transports.base import Reply

_LIMITS = re.compile(r"\b(MAX_JOB_ARRAY_SIZE|MAX_PEND_JOBS|CLEAN_PERIOD) = (\d+)")


class LsfSite(SiteQuestions):
    def __init__(self, run: Callable[[str], str], listing: str) -> None:
        self._run, self._listing = run, listing
        self.queues = f"{run('bqueues')} -w | awk '$3 ~ /^(Open|Closed):/ {{ print $1 }}'"

    def parts(self, job: FrozenJob) -> int:
        return split_name(options.merged(job.request, job.request, job.header or ()).get("-J", [""])[0])[2] or 1

    def sample(self, script: str) -> str:
        # It is killed by name, in case the reply is lost. To bkill, 0 means all jobs of that name.
        return (
            f"hpc_name=airflow-hpc-check-$$-$RANDOM; {self._run('bsub')} -H -J $hpc_name -W 1 -o /dev/null "
            f"bash {script} </dev/null >&2\nhpc_taken=$?; {self._listing}; hpc_listed=$?\n"
            f"{self._run('bkill')} -J $hpc_name 0 >&2; exit $((hpc_taken ? {NOT_TAKEN} : hpc_listed))"
        )

    def checks(self) -> list[Query[Finding]]:
        return [
            Query(f"{self._run('bhist')} -n 1 1 </dev/null", _history),
            Query(f"{self._run('bparams')} -a", _limits),
            Query(f'{self._run("bqueues")} -w -u "$(id -un)"', _queues),
        ]


def _history(reply: Reply) -> Finding:
    if reply.code == 0 or "No matching job found" in reply.text + reply.err:
        return Finding("history", "ok", "bhist answers")
    detail = f"None ({reply.complaint}). Once bjobs has forgotten a job, its exit record and its log decide."
    return Finding("history", "warning", detail, "Jobs run without it. Ask the site whether you may use bhist.")


def _limits(reply: Reply) -> Finding:
    if limits := _LIMITS.findall(reply.text):
        return Finding("limits", "ok", ", ".join(map("=".join, limits)))
    detail = f"bparams does not show them, so arrays are split at LSF's default: {reply.complaint}"
    return Finding("limits", "warning", detail, "Give the path of bparams in the connection's commands.")


def _queues(reply: Reply) -> Finding:
    queues = re.findall(r"^(\S+) +\d+ +((?:Open|Closed):\w+)", reply.text, re.MULTILINE)
    detail = ", ".join(f"{name} ({state})" for name, state in queues) or f"bqueues lists none: {reply.complaint}"
    if any(state.startswith("Open") for _, state in queues):
        return Finding("queues", "ok", detail)
    return Finding("queues", "warning", detail, "Ask the site which queue you may use, and set it as resources.queue.")
