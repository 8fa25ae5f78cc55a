"""Airflow's own permissions and audit log. All but the last are for routes with a ``dag_id`` in their path."""

import functools
from collections.abc import Callable
from typing import Annotated

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, auth_manager_from_app, requires_access_dag
from airflow.api_fastapi.logging.decorators import action_logging
from fastapi import Depends, Request

from airflow_hpc_provider._airflow.compat import teams

may_read_logs = Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS))
may_read_xcoms = Depends(requires_access_dag("GET", DagAccessEntity.XCOM))
may_edit_task = Depends(requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE))
#: Under the name of the route's function.
audited = Depends(action_logging())


def _xcom_reader(user: GetUserDep, request: Request) -> Callable[[str], bool]:
    manager = auth_manager_from_app(request)

    @functools.cache
    def may_read(dag_id: str) -> bool:
        details = DagDetails(id=dag_id, team_name=teams.of_dags([dag_id]).get(dag_id))
        return manager.is_authorized_dag(method="GET", access_entity=DagAccessEntity.XCOM, details=details, user=user)

    return may_read


#: Refuses whoever is signed out, and tells by a DAG's id what ``may_read_xcoms`` would.
MayReadXComsOf = Annotated[Callable[[str], bool], Depends(_xcom_reader)]
