"""The form in which an error leaves a task."""

import functools
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from airflow_hpc_provider import exceptions
from airflow_hpc_provider._core.engine.views.report import reasons_of
from airflow_hpc_provider._core.model.faults import AccessDenied, UnknownHost
from airflow_hpc_provider.exceptions import HpcError, InvalidStage, StageFailed


def for_airflow(error: HpcError) -> HpcError:
    """The error under its public name. If a retry could only repeat it, Airflow will not retry it."""
    kind = next(each for each in type(error).__mro__ if getattr(exceptions, each.__name__, None) is each)
    arguments = (str(error), error.result) if isinstance(error, StageFailed) else (str(error),)
    if _is_final(error):
        kind = _final(kind)
    if kind is type(error):
        return error
    public: HpcError = kind(*arguments)
    return public.with_traceback(error.__traceback__)


def _is_final(error: HpcError) -> bool:
    if isinstance(error, StageFailed):
        return reasons_of(error.result) == {"rejected"}
    return isinstance(error, InvalidStage | AccessDenied | UnknownHost)


@functools.cache
def _final(kind: type) -> type:
    """A namesake of ``kind``. The public class cannot be Airflow's, as the engine raises it too."""

    def reduce(error: Any) -> tuple[Any, ...]:
        return kind, (str(error), error.result) if isinstance(error, StageFailed) else (str(error),)

    return type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__, "__reduce__": reduce})
