"""Which stages on a cluster are this Airflow's, whose they are, and what of them is live. Changes nothing.

There are two proofs that a stage is ours. One is a ledger in a task's state store. The other, once that is
gone or replaced, is a folder that names one of this database's DAG versions, whose ids are random.
"""

import contextlib
import functools
import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.compat import cli_process, database, teams
from airflow_hpc_provider._airflow.compat.database import TaskKey, TaskRow
from airflow_hpc_provider._airflow.compat.supervisor import ENDED_STATES
from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._airflow.sweep import deployment
from airflow_hpc_provider._core.engine.state.store import LEDGER
from airflow_hpc_provider._core.engine.watch import inspection
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.findings import Presence
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.listing import StageFolder
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook

_TASK_KEY = TypeAdapter(TaskKey)
_INHERITED = "it may be that of the Airflow from which the database came; if that one is gone, give --inherited"
_NEWER = "its format is newer than this release of airflow-hpc-provider reads"


@dataclass
class OwnStage:
    task: TaskKey
    ledger: Ledger
    folder: StageFolder | None = None
    #: None if the task has been deleted.
    row: TaskRow | None = None
    live: list[Presence] = field(default_factory=list)

    @property
    def task_has_ended(self) -> bool:
        return self.row is None or self.row.state in ENDED_STATES


@dataclass
class Survey:
    stages: list[OwnStage] = field(default_factory=list)
    #: What is not ours or cannot be read, and why.
    left_alone: list[dict[str, str]] = field(default_factory=list)
    #: Why some stage's jobs could not be seen.
    errors: list[str] = field(default_factory=list)

    def leave(self, what: str, why: str) -> None:
        self.left_alone.append({"what": what, "why": why})


def take_survey(hook: BaseHpcHook, dag_id: str | None, team: str | None = None, *, inherited: bool = False) -> Survey:
    survey, scheduler = Survey(), hook._watcher.scheduler
    since = 0 if inherited else deployment.inherited_until()
    stages, unreadable = _stages_with_ledgers(hook, dag_id, survey)
    folders = portal.run(scheduler.staging.folders([stage.ledger for stage in stages.values()]))
    folders = [folder for folder in folders if dag_id in (None, folder.origin.get("dag_id"))]
    named = {str(folder.origin.get("dag_version")) for folder in folders}
    versions, own_versions = database.dag_versions(named), database.dag_versions(named, since)
    for folder in folders:
        stage_id = str(folder.origin.get("stage_id"))
        known = stages.get(stage_id)
        if known and root_of(known.ledger) == folder.path:
            if folder.readable:
                known.folder = folder
            else:
                survey.leave(folder.path, _NEWER)
                unreadable.add(known.task)
            continue
        claim = _claim(folder, hook, versions)
        if isinstance(claim, str):
            survey.leave(folder.path, claim)
        elif claim.task in unreadable:
            survey.leave(folder.path, "its task's ledger cannot be read")
        elif known and root_of(known.ledger):
            survey.leave(folder.path, "its stage's ledger names another folder")
        elif not known and folder.origin["dag_version"] not in own_versions:
            survey.leave(folder.path, _INHERITED)
        else:
            # If there is a ledger, its worker died between making the folder and noting it.
            stages[stage_id] = claim

    ours = []
    elsewhere = _on_other_connections(hook, team, {stage.task.dag_id for stage in stages.values()})
    for stage in sorted((each for each in stages.values() if each.task not in unreadable), key=lambda each: each.task):
        if why := elsewhere.get(stage.task.dag_id) or (
            any(sub.submitted_at < since for sub in stage.ledger.submissions) and _INHERITED
        ):
            survey.leave(stage.task.title_with_run, why)
        else:
            ours.append(stage)
    found = portal.run(
        inspection.census(scheduler, [(each.ledger, each.folder.tokens if each.folder else set()) for each in ours])
    )
    # Read last, so that a task which has begun meanwhile does not pass for a deleted one.
    rows = database.task_rows({stage.task for stage in ours})
    for stage, live in zip(ours, found, strict=True):
        if isinstance(live, HpcError):
            survey.errors.append(f"{stage.task.title_with_run}: {live}")
        else:
            stage.row, stage.live = rows.get(stage.task), live
            survey.stages.append(stage)
    return survey


def _on_other_connections(hook: BaseHpcHook, team: str | None, dag_ids: set[str]) -> dict[str, str]:
    """The DAGs for whose team the connection's id means another connection, each with the remedy."""

    @functools.cache
    def connection_of(name: str | None) -> object:
        with teams.acting_for(name), contextlib.suppress(InvalidStage):
            return endpoint_of(hook, hook.conn_id).fingerprint
        return None

    owners = dict.fromkeys(dag_ids) | teams.of_dags(dag_ids)
    return {
        dag_id: f"give --team {owner} to see them" if owner else "leave --team out to see them"
        for dag_id, owner in owners.items()
        if owner != team and connection_of(owner) != connection_of(team)
    }


def _stages_with_ledgers(
    hook: BaseHpcHook, dag_id: str | None, survey: Survey
) -> tuple[dict[str, OwnStage], set[TaskKey]]:
    """This connection's stages by id, and the tasks whose ledger cannot be read."""
    stages, unreadable, other_schedulers = {}, set(), set()
    for task, store in database.stores():
        if dag_id not in (None, task.dag_id):
            continue
        stored: Any = None
        try:
            if (text := store.read(LEDGER)) is None:
                continue
            ledger = Ledger.load(stored := json.loads(text))
        except UnknownFormat as error:
            unreadable.add(task)
            if not isinstance(stored, dict) or stored.get("conn_id", hook.conn_id) == hook.conn_id:
                survey.leave(task.title_with_run, str(error).partition("\n")[0])
            continue
        if (ledger.conn_id, ledger.scheduler) == (hook.conn_id, hook.conn_type):
            stages[ledger.stage_id] = OwnStage(task, ledger)
        elif ledger.conn_id == hook.conn_id:
            other_schedulers.add(ledger.scheduler)
    for name in sorted(other_schedulers):
        survey.leave(f"this connection's {name} stages", f"give --scheduler {name} to see them")
    return stages, unreadable


def _claim(folder: StageFolder, hook: BaseHpcHook, versions: dict[str, str]) -> OwnStage | str:
    """The stage of a folder that no ledger names, or why it is not ours."""
    origin = folder.origin
    if not folder.readable:
        return _NEWER
    try:
        task = _TASK_KEY.validate_python([origin.get(name) for name in TaskKey._fields])
    except ValidationError:
        return "no task made it"
    # A copy of the database has the same versions, but is served at another address.
    if (
        versions.get(str(origin.get("dag_version"))) != task.dag_id
        or origin.get("airflow_url") != cli_process.base_url()
    ):
        return "nothing shows that this Airflow made it"
    # Its jobs may be in a queue that this connection does not see.
    if (origin.get("scheduler"), origin.get("conn_id")) != (hook.conn_type, hook.conn_id):
        return f"it belongs to connection {origin.get('conn_id')!r} and scheduler {origin.get('scheduler')!r}"
    ledger = portal.run(inspection.ledger_for(hook._watcher.scheduler, folder))
    if isinstance(ledger, str):
        return ledger
    ledger.scheduler, ledger.conn_id = hook.conn_type, hook.conn_id
    return OwnStage(task, ledger, folder)
