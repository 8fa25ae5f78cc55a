"""With ``[core] multi_team``, DAGs belong to teams, and each team has connections of its own."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from airflow.configuration import conf
from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.team import Team
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.execution_time.context import _preset_connections
from sqlalchemy import select

from airflow_hpc_provider._airflow.compat.database import in_pieces, new_session


def are_on() -> bool:
    return conf.getboolean("core", "multi_team")


def names() -> list[str]:
    if not are_on():
        return []
    with new_session() as session:
        return sorted(session.scalars(select(Team.name)))


def of_dags(dag_ids: Collection[str]) -> dict[str, str | None]:
    """Leaves out the DAGs that have none."""
    found: dict[str, str | None] = {}
    for some in in_pieces(dag_ids) if are_on() else ():
        found |= DagModel.get_dag_id_to_team_name_mapping(some)
    return found


@contextlib.contextmanager
def acting_for(team: str | None) -> Iterator[None]:
    """Outside a task, hooks then find the connections that the team's tasks find."""
    token = _preset_connections.set(_Connections(team) if team else None)
    try:
        yield
    finally:
        _preset_connections.reset(token)


class _Connections(dict[str, Any]):
    def __init__(self, team: str) -> None:
        self._team = team

    def __contains__(self, conn_id: object) -> bool:
        with contextlib.suppress(AirflowNotFoundException):
            self[str(conn_id)] = Connection.get_connection_from_secrets(str(conn_id), team_name=self._team)
            return True
        return False
