"""The Airflow plugin: the sweeper's listener, a page, a tab on every task instance, and the app behind them."""

from airflow.plugins_manager import AirflowPlugin
from starlette.types import Receive, Scope, Send

from airflow_hpc_provider._airflow.sweep import listener

_MOUNT = "hpc-tab"


async def _serve(scope: Scope, receive: Receive, send: Send) -> None:
    # Every task loads the plugin, and only the API server should pay for importing its routes.
    from airflow_hpc_provider.ui.app import app

    # Airflow's permissions look for the auth manager in the app that serves the request.
    app.state = scope["app"].state
    await app(scope, receive, send)


class HpcPlugin(AirflowPlugin):
    name = "hpc"
    listeners = [listener]  # noqa: RUF012 - Airflow declares it so
    fastapi_apps = [  # noqa: RUF012
        {"name": "HPC tab", "url_prefix": f"/{_MOUNT}", "app": _serve}
    ]
    external_views = [  # noqa: RUF012
        {
            "name": "HPC",
            "destination": "task_instance",
            "url_route": "hpc",
            # Relative, so that it follows Airflow's own base URL under any prefix.
            "href": _MOUNT + "/index.html?dag={DAG_ID}&run={RUN_ID}&task={TASK_ID}&map={MAP_INDEX}",
        },
        {
            "name": "HPC",
            "destination": "nav",
            "url_route": "hpc-stages",
            "href": f"{_MOUNT}/fleet.html",
            "icon": f"{_MOUNT}/fleet.svg",
        },
    ]
