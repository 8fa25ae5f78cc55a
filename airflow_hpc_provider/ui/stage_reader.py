"""One request's way to a task's stage: what Airflow has stored of it and, only if that is not enough, its cluster."""

import asyncio
import contextlib
import functools
import json
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from fastapi import HTTPException

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.compat import teams
from airflow_hpc_provider._airflow.compat.database import TaskKey
from airflow_hpc_provider._airflow.connections import endpoint_of, shared_watcher
from airflow_hpc_provider._airflow.secrets.vault import AirflowVault
from airflow_hpc_provider._core.engine.state.entries import Result
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.model.faults import AccessDenied
from airflow_hpc_provider._core.model.secrets import Blindfold, Mask
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging import job_index, layout, secret_references
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.ui.task_address import logs_of

_PATIENCE = 60
# A site locks an account whose logins keep failing, and each click would be another.
_AFTER_DENIAL = 600

_Value = TypeVar("_Value")
#: By connection, with its credentials: when its login was last refused, and with which words.
_denials: dict[object, tuple[float, str]] = {}


class NotFromHere(HpcError):
    """The API server cannot do it, but a command may."""


class Home(NamedTuple):
    """The stage folder in which a job ran, and its slot there."""

    root: str
    slot: int


class StageReader(contextlib.ExitStack):
    """All of it blocks."""

    def __init__(self, task: TaskKey, stage_id: str) -> None:
        super().__init__()
        self.task, self._stored = task, logs_of(task, stage_id)
        self.ledger = self._stored.ledger
        self.root = layout.root_of(self.ledger)
        self._team = teams.of_dags([task.dag_id]).get(task.dag_id)
        self._login: object = None
        self.enter_context(teams.acting_for(self._team))

    @contextlib.contextmanager
    def or_by(self, command: str) -> Iterator["StageReader"]:
        """The page shows what follows an error's empty line as a command."""
        with self:
            try:
                yield self
            except NotFromHere as error:
                raise HpcError(f"{error} Where a worker runs, this does it:\n\n{command}") from None
            except (ClusterUnreachable, InvalidStage) as error:
                cause = " ".join(str(error).split()).rstrip(".")
                raise HpcError(
                    f"Airflow's API server cannot reach the cluster: {cause}. Where a worker runs, this does it:"
                    f"\n\n{command}"
                ) from None

    def command(self, name: str, *options: str, job: str | None = None) -> str:
        """An ``airflow hpc`` command about this stage."""
        ledger, team = self.ledger, ["--team", self._team] if self._team else []
        chosen = ["--scheduler", ledger.scheduler, *team, "--stage", ledger.stage_id]
        named = [ledger.conn_id or "-", *([] if job is None else [job])]
        guard = ["--"] if job and job.startswith("-") else []
        return shlex.join(["airflow", "hpc", name, *chosen, *options, *guard, *named])

    def run(self, work: Awaitable[_Value]) -> _Value:
        try:
            return portal.run(asyncio.wait_for(work, _PATIENCE))
        except TimeoutError:
            raise ClusterUnreachable(f"it has not answered in {_PATIENCE} s") from None
        except AccessDenied as error:
            _denials[self._login] = time.monotonic(), str(error)
            raise

    def each(self, batches: AsyncIterator[list[_Value]]) -> Iterator[list[_Value]]:
        while (some := self.run(anext(batches, None))) is not None:
            yield some

    def require(self, slot: int) -> None:
        if slot not in self.ledger.slots:
            raise HTTPException(404, "The stage has no such job. Reload the page.")

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        """Requests share its login for as long as they keep coming."""
        hook = BaseHpcHook._class_for(self.ledger.scheduler)
        kind, endpoint = hook.scheduler_class, endpoint_of(hook, self.ledger.conn_id)
        shared = shared_watcher(kind, endpoint)
        scheduler = self.run(shared.__aenter__()).scheduler
        self.callback(lambda: self.run(shared.__aexit__(None, None, None)))
        stamp = scheduler.shared_folder and scheduler.shared_folder.transport.credentials_stamp()
        self._login = endpoint.fingerprint, repr(stamp)
        return scheduler

    @functools.cached_property
    def folder(self) -> SharedFolder:
        """Only one that names this stage and its DAG, since a ledger can be edited."""
        if (folder := self.scheduler.shared_folder) is None:
            raise HpcError(
                f"The jobs of {self.scheduler.title} share no folder with Airflow, so their files cannot be read. The "
                "ends of their logs, and their outputs, are in the task's result."
            )
        if not self.root:
            raise HpcError("The stage has no folder yet.")
        denied_at, words = _denials.get(self._login, (-_AFTER_DENIAL, ""))
        if words and time.monotonic() < denied_at + _AFTER_DENIAL:
            raise AccessDenied(words)
        try:
            reply = self.run(folder.run_in(self.ledger, f"head -c 8192 {layout.ORIGIN}"))
        except ClusterUnreachable:
            raise
        except HpcError as error:
            if self.ledger.archived and self.ledger.rules.cleanup != "never":
                raise HpcError("The stage's files have been removed, as its policy's cleanup asks.") from None
            raise NotFromHere(f"Airflow's API server cannot see the stage's files. {error}") from None
        with contextlib.suppress(ValueError, LookupError, TypeError):
            origin = json.loads(reply.out)
            if (origin["stage_id"], origin["dag_id"]) == (self.ledger.stage_id, self.task.dag_id):
                return folder
        raise HpcError(f"{self.root} is not this stage's folder: its {layout.ORIGIN} says otherwise.")

    @functools.cached_property
    def logs(self) -> StageLogs:
        folder = None if self._stored.can_load else self.folder
        logs = StageLogs(self._stored.store, self.ledger, folder, read_only=True)
        if logs.heads.older:
            self.run(logs.load_jobs())
        return logs

    def mask_or_blindfold(self, references: Sequence[str]) -> Mask:
        return AirflowVault(renders=False, variable=teams.variable).mask(references, alone=True)

    def mask(self, references: Sequence[str]) -> Mask:
        if isinstance(mask := self.mask_or_blindfold(references), Blindfold):
            raise NotFromHere("The stage has secrets that Airflow's API server cannot look up, and so cannot mask.")
        return mask

    def hidden_in(self, home: Home) -> list[str]:
        """References to the secrets that a job's files may hold: this stage's, and those of the stage that ran it."""
        theirs = self.run(secret_references.read(self.folder.transport, home.root))
        if theirs is None and home.root != self.root:
            raise NotFromHere("This job's result was taken from a run whose folder does not say what to mask.")
        return sorted({*self.ledger.hidden, *(theirs or ())})

    def result_in(self, slot: int) -> Result | None:
        return self.run(self.logs.result_in(slot))

    def home_of(self, slot: int) -> Home:
        """That of a reused job is in another stage, which must be this DAG's: permissions go by DAG."""
        folder = self.folder
        result = self.result_in(slot) if slot in self.ledger.logs.reused else None
        if result is None or result.status.stage_id == self.ledger.stage_id:
            return Home(self.root, slot)
        for each in self.run(folder.folders([])):
            if each.origin.get("stage_id") == result.status.stage_id:
                if each.origin.get("dag_id") != self.task.dag_id:
                    raise NotFromHere("This job's result was taken from another DAG, whose files are not shown here.")
                slots = self.run(job_index.slots_of(folder.transport, [each.path], str(result.status.name)))
                if each.path in slots:
                    return Home(each.path, slots[each.path])
        raise HpcError("This job's result was taken from another run, whose files have been removed.")
