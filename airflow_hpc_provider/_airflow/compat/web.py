"""Airflow's own permissions and audit log, for routes that have a ``dag_id`` in their path."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.api_fastapi.logging.decorators import action_logging
from fastapi import Depends

may_read_logs = Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS))
may_read_xcoms = Depends(requires_access_dag("GET", DagAccessEntity.XCOM))
may_edit_task = Depends(requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE))
#: Under the name of the route's function.
audited = Depends(action_logging())
