"""Tests a connection, and says how to mend what fails."""

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.task import defer_race
from airflow_hpc_provider._core.engine.watch import inspection
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook


def diagnose(hook: BaseHpcHook) -> list[Finding]:
    try:
        scheduler = hook._watcher.scheduler
    except HpcError as error:
        return [Finding.of_error("connection", error)]
    try:
        job_specs([{"command": "true"}], scheduler.site.job_defaults)
        settings = Finding("connection", "ok", "its settings are valid")
    except HpcError as error:
        settings = Finding("connection", "failed", str(error), "Correct the connection's job_defaults.")
    return [settings, *portal.run(inspection.diagnose(scheduler))]


def check_executor() -> Finding:
    unsafe = defer_race.unsafe_executors()
    if not unsafe:
        return Finding("executor", "ok", "it does not fail a deferred task for waking early")
    if unsafe[0] in defer_race.LOCAL_EXECUTOR:
        verb, remedy = "can", f"In [core] executor, replace {unsafe[0]} with {defer_race.OUR_EXECUTOR}."
    else:
        verb, remedy = "may", "Give HPC tasks a retry, which attaches to their jobs."
    detail = f'{unsafe[0]} {verb} fail a deferred task that wakes early, as "state changed externally".'
    return Finding("executor", "warning", detail, remedy)
