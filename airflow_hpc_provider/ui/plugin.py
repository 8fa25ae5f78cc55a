"""The Airflow plugin: the sweeper's listener, a tab on every task instance, and the files of its page.

The files are public and hold no data. The page asks Airflow's REST API for that, with the user's own session.
"""

from pathlib import Path

from airflow.plugins_manager import AirflowPlugin
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from airflow_hpc_provider._airflow.sweep import listener

_MOUNT = "hpc-tab"
_HEADERS = {
    # Or a browser would mix the modules of two releases after an upgrade.
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _Page(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


class HpcPlugin(AirflowPlugin):
    name = "hpc"
    listeners = [listener]  # noqa: RUF012 - Airflow declares it so
    fastapi_apps = [  # noqa: RUF012
        {"name": "HPC tab", "url_prefix": f"/{_MOUNT}", "app": _Page(directory=Path(__file__).with_name("static"))}
    ]
    external_views = [  # noqa: RUF012
        {
            "name": "HPC",
            "destination": "task_instance",
            "url_route": "hpc",
            # Relative, so that it follows Airflow's own base URL under any prefix.
            "href": _MOUNT + "/index.html?dag={DAG_ID}&run={RUN_ID}&task={TASK_ID}&map={MAP_INDEX}",
        }
    ]
