"""What the sensors have in common."""

import functools
import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._airflow.compat import supervisor
from airflow_hpc_provider._airflow.connections import endpoint_of, shared_watcher
from airflow_hpc_provider._airflow.errors import for_airflow
from airflow_hpc_provider._airflow.task import defer_race
from airflow_hpc_provider._core.engine.watch.sensing import FINAL, WAITS, Wait
from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError
from airflow_hpc_provider.hooks.base import BaseHpcHook
from airflow_hpc_provider.operators.base import _DEFERRABLE, BaseHpcOperator
from airflow_hpc_provider.triggers.sensing import SensorTrigger


class BaseHpcSensor(BaseSensorOperator):
    """Takes the arguments of Airflow's sensors too.

    :param conn_id: the connection to the cluster.
    :param deferrable: wait in the triggerer, and hold no worker. By default as for the operators.
    """

    ui_color = BaseHpcOperator.ui_color
    _kind: ClassVar[str]

    def __init__(self, *, conn_id: str | None = None, deferrable: bool = _DEFERRABLE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        # A mistake in the DAG is no reason for soft_fail to skip.
        try:
            hook = self._hook
            self._wait.check(hook._watcher.scheduler)
            hook._close()
        except HpcError as error:
            raise for_airflow(error) from None
        if not self.deferrable:
            return super().execute(context)
        # The worker does not look first: in a crowd of sensors, each would cost a login.
        trigger = SensorTrigger(
            kind=self._kind,
            subject=self._wait.subject,
            interval=self.poke_interval,
            scheduler=hook.conn_type,
            conn_id=hook.conn_id,
            since=time.time(),
            startup=defer_race.startup_seconds(context["ti"]),
        )
        if supervisor.is_supervised():
            defer_race.make_exit_seen()
        raise TaskDeferred(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" in event:
            raise (AirflowFailException if event["final"] else ClusterUnreachable)(event["error"])
        return event["value"]

    def poke(self, context: Context) -> PokeReturnValue:
        scheduler, endpoint = self._hook.scheduler_class, endpoint_of(self._hook, self._hook.conn_id)

        async def look() -> Any:
            async with shared_watcher(scheduler, endpoint) as watcher:
                return await self._wait.run(watcher.scheduler, once=True)

        try:
            value = portal.run(look())
        except FINAL as error:
            raise AirflowFailException(str(error)) from None
        return PokeReturnValue(value is not None, value)

    @functools.cached_property
    def _hook(self) -> BaseHpcHook:
        return self._make_hook()

    @functools.cached_property
    def _wait(self) -> Wait[Any]:
        return WAITS[self._kind](self._subject(), self.poke_interval, self.log)

    @abstractmethod
    def _make_hook(self) -> BaseHpcHook: ...

    @abstractmethod
    def _subject(self) -> str: ...


class BaseHpcJobSensor(BaseHpcSensor):
    """Waits for a job to end, and fails unless it has completed. It never cancels the job.

    :param native_id: the scheduler's id of a job, of an array, or of one job in an array.
    """

    hook_class: ClassVar[type[BaseHpcHook]]
    template_fields: Sequence[str] = ("conn_id", "native_id")
    _kind = "job"

    def __init__(self, *, native_id: str | int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.native_id = native_id

    def _make_hook(self) -> BaseHpcHook:
        return self.hook_class(self.conn_id)

    def _subject(self) -> str:
        return str(self.native_id).strip()
