"""Which scheduler a command is about, and the other arguments that can be wrong."""

import contextlib
import json
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_hpc_provider._airflow.compat import teams
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook


class WrongArgument(HpcError):
    """The command cannot work as it was typed."""


def json_argument(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise WrongArgument(f"{flag} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise WrongArgument(f"{flag} must be a JSON object, in braces.")
    return value


def for_team(team: str | None) -> contextlib.AbstractContextManager[None]:
    if team is not None and team not in (known := teams.names()):
        choices = f"Choose from: {', '.join(known)}." if known else "This Airflow has none, so leave --team out."
        raise WrongArgument(f"There is no team {team!r}. {choices}")
    return teams.acting_for(team)


def hook_for(conn_id: str | None, scheduler: str | None) -> BaseHpcHook:
    known = sorted(SCHEDULERS)
    choices = ", ".join(known)
    if scheduler is not None and scheduler not in known:
        raise WrongArgument(f"There is no scheduler {scheduler!r}. Choose from: {choices}.")
    if conn_id is None or conn_id == "-":
        if scheduler is None:
            raise WrongArgument("Name a connection; or, for jobs on this machine, give --scheduler local.")
        conn_id = BaseHpcHook._class_for(scheduler).default_conn_name
        if conn_id is None:
            return BaseHpcHook._class_for(scheduler)()
    try:
        kind = BaseHook.get_connection(conn_id).conn_type
    except AirflowNotFoundException:
        hint = " If it is a team's, give --team." if teams.are_on() else ""
        raise WrongArgument(f"There is no connection {conn_id!r}. See `airflow connections list`.{hint}") from None
    # Any operator may use any connection, so the flag outranks the type.
    scheduler = scheduler or ("slurm" if kind == "ssh" else str(kind))
    if scheduler not in known:
        raise WrongArgument(f"Connection {conn_id!r} is of type {kind!r}. Give --scheduler, one of: {choices}.")
    return BaseHpcHook._class_for(scheduler)(conn_id)
