"""What HTCondor tells of its pool, for ``airflow hpc check``."""

import re
from collections.abc import Callable

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.schedulers.batch.site import Cap, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Query, Ticket
from airflow_hpc_provider._core.transports.base import Reply

_LIMITS = ("MAX_JOBS_PER_SUBMISSION", "MAX_JOBS_PER_OWNER", "MAX_JOBS_SUBMITTED")


class HTCondorSite(SiteQuestions):
    def __init__(self, program: Callable[[str], str], shared: bool) -> None:
        self._program, self._shared = program, shared

    def caps(self, ticket: Ticket, refusal: str) -> Query[list[Cap]] | None:
        """How much of it is used is not known, but its size tells whether a submission could ever fit."""
        if not (name := next((name for name in _LIMITS if name in refusal), None)):
            return None
        return Query(
            f'echo "most=$({self._program("condor_config_val")} -schedd {name})"',
            lambda reply: [Cap(name, int(limit), 0) for limit in re.findall(r"(?m)^most=(\d+)$", reply.text)],
        )

    def checks(self) -> list[Query[Finding]]:
        setting, status = self._program("condor_config_val"), self._program("condor_status")
        return [
            Query(f"{self._program('condor_history')} -xml -limit 1 -attributes ClusterId", _history),
            Query("\n".join(f'echo "{name}=$({setting} -schedd {name})"' for name in _LIMITS), _limits),
            Query(
                f'echo "here $({setting} FILESYSTEM_DOMAIN)"; {status} -format "slot %s\\n" FileSystemDomain',
                self._pool,
            ),
        ]

    def _pool(self, reply: Reply) -> Finding:
        here = "".join(re.findall(r"(?m)^here (.*)", reply.text))
        domains = re.findall(r"(?m)^slot (.*)", reply.text)
        if not domains:
            remedy = "Jobs wait until there is one. That is usual in a pool that starts its nodes on demand."
            return Finding("pool", "warning", f"condor_status lists no slot. {reply.err}".strip(), remedy)
        near = sum(domain.lower() == here.lower() for domain in domains)
        detail = f"{len(domains)} slot(s), of which {near} share this host's files ({here})"
        if self._shared and not near:
            return Finding("pool", "failed", f"{detail}, so no job would start.", "Set shared_folder to false.")
        return Finding("pool", "ok", detail)


def _history(reply: Reply) -> Finding:
    if reply.code == 0 and "<classads>" in reply.text:
        return Finding("accounting", "ok", "condor_history answers")
    detail = f"None ({reply.complaint}). Verdicts rest on the jobs' exit records, and peak memory is unknown."
    return Finding("accounting", "warning", detail, "Jobs run without it. Ask the site to set HISTORY.")


def _limits(reply: Reply) -> Finding:
    if found := re.findall(r"(?m)^MAX_\w+=\d+$", reply.text):
        return Finding("limits", "ok", ", ".join(found))
    detail = f"condor_config_val does not show them, so arrays are split at HTCondor's default: {reply.complaint}"
    return Finding("limits", "warning", detail, "If the site caps your jobs, set max_submitted in the connection.")
