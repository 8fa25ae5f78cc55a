"""The button that leads from a task instance to its job's own page."""

from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink

from airflow_hpc_provider._airflow.display.publishing import read_head


class JobPageLink(BaseOperatorLink):
    """Empty, and so not shown, unless the service has such pages or the connection has a ``job_url``."""

    @property
    def name(self) -> str:
        return "Job page"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        task = {"dag_id": ti_key.dag_id, "run_id": ti_key.run_id, "task_id": ti_key.task_id}
        head = read_head({**task, "map_index": -1 if ti_key.map_index is None else ti_key.map_index})
        return (head or {}).get("link") or ""
