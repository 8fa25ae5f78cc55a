"""What Grid Engine tells of its site, for errors and for ``airflow hpc check``."""

import re
from collections.abc import Callable

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.schedulers.batch.site import NOT_TAKEN, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Query
from airflow_hpc_provider._core.schedulers.gridengine.settings import GridEngineSettings
from airflow_hpc_provider._core.transports.base import Reply


class GridEngineSite(SiteQuestions):
    def __init__(self, program: Callable[[str], str], settings: GridEngineSettings, listing: str) -> None:
        self._program, self._settings, self._listing = program, settings, listing

    def sample(self, script: str) -> str:
        # It is deleted by name, in case the reply is lost.
        qsub, qdel = self._program("qsub"), self._program("qdel")
        return (
            f"hpc_name=airflow-check-$$-$RANDOM; {qsub} -h -b n -sync n -N $hpc_name {script} >&2\n"
            f"hpc_code=$?; ({self._listing}); hpc_listed=$?\n"
            f"{qdel} $hpc_name >&2; exit $((hpc_code ? {NOT_TAKEN} : hpc_listed))"
        )

    def checks(self) -> list[Query[Finding]]:
        qconf = self._program("qconf")
        return [
            Query(f'{self._program("qacct")} -o "$(id -un)" -d 1', _accounting),
            Query(f"{qconf} -sconf && {qconf} -ssconf", _limits),
            Query(f"{qconf} -spl; {qconf} -sc", self._resources),
        ]

    def _resources(self, reply: Reply) -> Finding:
        environments = re.findall(r"(?m)^([\w.+-]+)$", reply.text)
        known = {name for names in re.findall(r"(?m)^(\w\S*) +(\S+) +[A-Z]", reply.text) for name in names}
        environment, memory = self._settings.parallel_environment, self._settings.memory_resource
        if memory not in known:
            remedy = "Set memory_resource in the connection to one that `qconf -sc` lists."
            return Finding("resources", "warning", f"Jobs cannot ask for memory: there is no {memory}.", remedy)
        if environment not in environments and "*" not in environment:
            detail = f"Jobs cannot ask for several CPUs: there is no parallel environment {environment}."
            remedy = f"Set parallel_environment in the connection. The site has: {', '.join(environments) or 'none'}."
            return Finding("resources", "warning", detail, remedy)
        gpus = self._settings.gpu_resource
        detail = (
            f"CPUs by -pe {environment}, memory by {memory}, {f'GPUs by {gpus}' if gpus in known else f'no {gpus}'}"
        )
        return Finding("resources", "ok", detail)


def _accounting(reply: Reply) -> Finding:
    if "WALLCLOCK" in reply.text:
        return Finding("accounting", "ok", "qacct answers")
    detail = f"None ({reply.complaint}). A job that Grid Engine kills ends as lost, and peak memory is unknown."
    remedy = "Unless no job has ended here yet, ask the site to let this host read the accounting file."
    return Finding("accounting", "warning", detail, remedy)


def _limits(reply: Reply) -> Finding:
    found = dict(re.findall(r"(?m)^(max_aj_tasks|max_u_jobs|max_jobs|schedd_job_info) +(\w+)", reply.text))
    if reply.code or not found:
        detail = f"qconf does not show them, so arrays are split at Grid Engine's default: {reply.complaint}"
        return Finding("limits", "warning", detail, "Ask the site to allow `qconf -sconf` on this host.")
    silent = "; so Grid Engine does not say why a job waits" * (found.get("schedd_job_info") == "false")
    return Finding("limits", "ok", ", ".join(f"{key}={value}" for key, value in found.items()) + silent)
