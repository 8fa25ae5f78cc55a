"""Sends a function's arguments as the objects that they are. Nothing that comes back is ever unpickled."""

import base64
import io
import pickle
import types
from typing import Any

from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.remote.call_function import PICKLED
from airflow_hpc_provider.exceptions import InvalidStage

# The newest that Python 3.6 reads.
_PROTOCOL = 4


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            module = str(value.__module__)
            if module.partition(".")[0] in ("__main__", "airflow") or module.startswith("unusual_prefix_"):
                raise pickle.PicklingError(f"{value.__name__} is defined in {module}, which a node cannot import")
        return NotImplemented


def with_pickled_params(spec: JobSpec) -> JobSpec:
    """A variable says so, and not a mark in the values, which an upstream task's text could imitate."""
    if spec.serializer == "pickle":
        return spec
    params = {}
    for name, value in spec.params.items():
        try:
            _Pickler(pickled := io.BytesIO(), _PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidStage(
                f"The param {name!r} of job {spec.name or spec.function!r} cannot be pickled: {error}. Pass plain "
                "values, or objects whose classes are in source_dir or installed on the nodes."
            ) from None
        params[name] = base64.b64encode(pickled.getvalue()).decode()
    return spec.model_copy(update={"params": params, "env": {**spec.env, PICKLED: "1"}})
