"""``.batch()`` and ``.batch_kwargs()``: many calls of a decorated function, as the jobs of one task."""

import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from airflow.sdk import XComArg

from airflow_hpc_provider._airflow.compat import masking
from airflow_hpc_provider._airflow.compat.decorators import DecoratedFunction
from airflow_hpc_provider._airflow.compat.references import ResolveMixin
from airflow_hpc_provider._core.model.defaults import require_stage_size
from airflow_hpc_provider._core.model.sizes import MOST_PACKED
from airflow_hpc_provider._core.remote.pickles import is_reference, type_name
from airflow_hpc_provider.exceptions import InvalidStage

_WIDEST = 80


class BatchableFunction(DecoratedFunction[..., Any, Any]):
    def batch(self, **lists: Any) -> XComArg:
        """As ``expand``, with the same product and order, but one task. It returns the list of the calls' values."""
        if not lists:
            raise TypeError("batch() needs a list to go through, as in batch(depth=[1, 2]).")
        for name, values in lists.items():
            if not isinstance(values, ResolveMixin):
                _require_list(f"batch({name}=...)", values, TypeError)
        _require_new(lists, self.kwargs.get("op_kwargs", {}), TypeError)
        return self._batched({"lists": lists})

    def batch_kwargs(self, rows: Any) -> XComArg:
        """Likewise as ``expand_kwargs``, with a dict of arguments for each call."""
        if not isinstance(rows, ResolveMixin):
            _require_list("batch_kwargs()", rows, TypeError)
        return self._batched({"rows": rows})

    def _batched(self, over: dict[str, Any]) -> XComArg:
        made = self.override(batched_over=over)
        made.multiple_outputs = False
        return made(**made.kwargs.pop("op_kwargs", {}))


def rows_of(over: Mapping[str, Any], shared: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each call's own arguments, once ``over`` has been rendered."""
    if "rows" in over:
        rows = _items("batch_kwargs()", over["rows"])
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping) or is_reference(row) or not all(isinstance(key, str) for key in row):
                found = f"a pickled {row['type']}" if is_reference(row) else f"a {type(row).__name__}"
                raise InvalidStage(f"batch_kwargs() takes dicts of arguments by name, but item {index} is {found}.")
            _require_new(row, shared, InvalidStage)
        return rows
    lists = {name: _items(f"batch({name}=...)", values) for name, values in over["lists"].items()}
    require_stage_size(math.prod(map(len, lists.values())), MOST_PACKED)
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def call_text(function: str, row: Mapping[str, Any]) -> str:
    shown = ", ".join(f"{name}={_shown(name, value)}" for name, value in row.items())
    return masking.redacted(f"{function}({shown})")


def _shown(name: str, value: Any) -> str:
    if is_reference(value):
        return f"<pickled {value['type']}>"
    if masking.is_sensitive(name):
        return "***"
    if not isinstance(value, str | int | float | list | tuple | dict | None):
        text = masking.redacted(repr(value))
        return text if len(text) <= _WIDEST and "\n" not in text else f"<{type_name(value)}>"
    # Before it is cut, or a part of a secret would be left.
    short = reprlib.Repr()
    short.maxstring, short.maxlevel = _WIDEST, 3
    return short.repr(masking.redact(value, name))


def _items(title: str, values: Any) -> list[Any]:
    if is_reference(values):
        raise InvalidStage(
            f"{title} was given a pickled {values['type']}, which Airflow cannot look into. Let the task that makes it "
            "return a list, and pass that straight to batch."
        )
    _require_list(title, values, InvalidStage)
    require_stage_size(len(values), MOST_PACKED)
    return list(values.items() if isinstance(values, Mapping) else values)


def _require_list(title: str, values: object, error: type[Exception]) -> None:
    # A table would give the names of its columns.
    is_array = getattr(values, "ndim", 0) > 0 and not hasattr(values, "columns")
    if not (isinstance(values, Sequence | Mapping) or is_array) or isinstance(values, str | bytes):
        raise error(f"{title} takes a list, or a task's output that is one, but was given a {type(values).__name__}.")


def _require_new(names: Iterable[str], shared: Mapping[str, Any], error: type[Exception]) -> None:
    if twice := [name for name in names if name in shared]:
        raise error(f"The argument {twice[0]!r} is given both to partial() and for each call. Remove one.")
