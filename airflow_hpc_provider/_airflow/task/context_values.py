"""Fills the parameters of a job's function that are named like data in Airflow's context."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.remote.call_function import MOMENT, MOMENTS
from airflow_hpc_provider.exceptions import InvalidStage

MAP_INDEX = "map_index"


def offered(context: Any, function: Callable[..., Any]) -> dict[str, Any]:
    """What the context holds under the names of the function's parameters."""
    known: dict[str, Any] = {**context, MAP_INDEX: context["ti"].map_index}
    return {
        # Some of the context's dates are proxies, which ask for their value when they are first used.
        name: getattr(known[name], "__wrapped__", known[name]) if name.startswith("prev_") else known[name]
        for name, each in inspect.signature(function).parameters.items()
        if name in known and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def lacking(title: str, values: Mapping[str, Any], given: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The params and the variables that give a function those ``values`` which it is not ``given``."""
    filled = {name: value for name, value in values.items() if name not in given}
    for name, value in filled.items():
        if name != "params" and not isinstance(value, str | int | float | datetime | None):
            raise InvalidStage(
                f"{title} takes {name}, a part of Airflow's context that cannot reach the cluster. Pass what you "
                f'need of it as an argument, such as attempt="{{{{ ti.try_number }}}}"; or rename the parameter.'
            )
    moments = {
        name: value.astimezone(UTC).strftime(MOMENT) for name, value in filled.items() if isinstance(value, datetime)
    }
    return filled | moments, {MOMENTS: " ".join(moments)} if moments else {}


def filling_required(context: Any) -> Callable[[JobSpec], JobSpec]:
    """For a ``Job``, whose function need not know of Airflow: its ``ds=None`` may well be a data set."""

    @functools.cache
    def required(function: Callable[..., Any]) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            parameters = inspect.signature(function).parameters
            found = offered(context, function)
            return {name: value for name, value in found.items() if parameters[name].default is inspect.Parameter.empty}
        return {}

    def fill(spec: JobSpec) -> JobSpec:
        if not inspect.isfunction(spec.function) or (values := required(spec.function)).keys() <= spec.params.keys():
            return spec
        params, env = lacking(f"{spec.function.__name__}()", values, spec.params)
        return spec.model_copy(update={"params": spec.params | params, "env": spec.env | env})

    return fill
