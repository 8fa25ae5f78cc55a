"""An auth manager with users who are logged in, but may not read everything."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class Restricting(SimpleAuthManager):
    def is_authorized_dag(self, *, user, access_entity=None, details=None, **rest):
        if user.username == "no_dag" and details and details.id:
            return False
        if user.username == "other_team" and details and details.id not in (None, "plain"):
            return False
        if user.username == "no_xcom" and access_entity == DagAccessEntity.XCOM:
            return False
        if user.username == "no_log" and access_entity == DagAccessEntity.TASK_LOGS:
            return False
        return super().is_authorized_dag(user=user, access_entity=access_entity, details=details, **rest)
