"""What PBS tells of its site, mostly for ``airflow hpc check``."""

import re
from collections.abc import Callable

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.schedulers.batch.site import NOT_TAKEN, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Query
from airflow_hpc_provider._core.schedulers.pbs import options
from airflow_hpc_provider._core.schedulers.pbs.replies import LABEL
from airflow_hpc_provider._core.transports.base import Reply

_LIMITS = re.compile(r"^ +(max_(?:job_)?array_size|max_queued|max_user_queuable|max_run) = (.+)", re.MULTILINE)


class PbsSite(SiteQuestions):
    def __init__(self, program: Callable[[str], str], listing: str, *, torque: bool) -> None:
        self._program, self._listing, self._torque = program, listing, torque
        self.queues = f"{program('qstat')} -Q -f | sed -n 's/^Queue: //p'"

    def parts(self, job: FrozenJob) -> int:
        return options.parts(options.merged(job.request, job.request, job.header or (), torque=self._torque)) or 1

    def sample(self, script: str) -> str:
        # It is deleted by name, in case the reply is lost.
        qsub, qselect, qdel = map(self._program, ("qsub", "qselect", "qdel"))
        label = "hpc-" + "".join(re.findall(r"tokens/(\w+)", script))
        return (
            f"{qsub} -h -N {label[:15]} -l walltime=60 -o /dev/null -j oe -v {LABEL}={label} {script} >&2\n"
            f"hpc_taken=$?; ({self._listing}); hpc_listed=$?\n"
            f"for hpc_id in $({qselect} -N {label[:15]} -u \"$(id -un)\" | grep -E '^[0-9]+(\\.[^ ]+)?$'); do\n"
            f'{qdel} "$hpc_id" >&2; done; exit $((hpc_taken ? {NOT_TAKEN} : hpc_listed))'
        )

    def checks(self) -> list[Query[Finding]]:
        qstat = self._program("qstat")
        return [
            Query(f"{qstat} -B -f", _history),
            Query(f"{qstat} -B -f", _limits),
            Query(f"{qstat} -B -f | grep default_queue; {qstat} -Q -f", _queues),
        ]


def _history(reply: Reply) -> Finding:
    if re.search(r"job_history_enable = True|keep_completed = [1-9]", reply.text):
        return Finding("history", "ok", "the server keeps jobs that have ended")
    detail = "The server forgets jobs as they end. Verdicts rest on exit records and logs, and peak memory is unknown."
    remedy = "Jobs run without it. For more, ask the site to set job_history_enable, or on Torque keep_completed."
    return Finding("history", "warning", detail, remedy)


def _limits(reply: Reply) -> Finding:
    if reply.code:
        return Finding("limits", "warning", f"qstat does not show them: {reply.complaint}", "Ask the site for them.")
    return Finding("limits", "ok", ", ".join(map("=".join, _LIMITS.findall(reply.text))) or "none on the server")


def _queues(reply: Reply) -> Finding:
    default, *records = re.split(r"^Queue: ", reply.text, flags=re.MULTILINE)
    enabled = [record.split()[0] for record in records if "enabled = True" in record]
    usual = default.partition("default_queue = ")[2].partition("\n")[0]
    detail = ", ".join(f"{name} (default)" if name == usual else name for name in enabled) or "none is enabled"
    if usual in enabled:
        return Finding("queues", "ok", detail)
    remedy = "No default queue is enabled. Set resources.queue, in each job or in the connection's job_defaults."
    return Finding("queues", "warning", detail, remedy)
