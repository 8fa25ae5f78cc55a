"""Reads secrets from Airflow's connections and variables."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from airflow.sdk import BaseHook, Variable

from airflow_hpc_provider._airflow.compat import masking
from airflow_hpc_provider._core.model.secrets import UNTRACED, Blindfold, Mask, is_address, parts_of
from airflow_hpc_provider.exceptions import InvalidStage

_LONGEST = 64 * 1024
#: With these begin the references to all that a template may have taken from a connection or a variable.
ALL_OF_CONNECTION, ALL_OF_VARIABLE = "template-conn:", "template-var:"


class AirflowVault:
    """``renders`` means that this process has rendered the task's templates, so Airflow knows their secrets here."""

    def __init__(self, *, renders: bool, variable: Callable[[str], Any] = Variable.get) -> None:
        self._renders, self._variable = renders, variable

    def value(self, reference: str) -> str:
        conn_id, field = parts_of(reference)
        try:
            found = self._variable(field) if conn_id is None else _field(BaseHook.get_connection(conn_id), field)
        except Exception as error:
            # Each secrets backend has errors of its own.
            raise InvalidStage(
                f"The secret {reference!r} cannot be read: {error}. Add it, or correct the name."
            ) from None
        text = found if isinstance(found, str) else json.dumps(found)
        if found in (None, "") or "\0" in text or len(text) > _LONGEST:
            raise InvalidStage(
                f"The secret {reference!r} is not set, has a NUL, or is over 64 kB. Give it another value."
            )
        masking.mask_secret(text)
        return text

    def mask(self, references: Sequence[str], *, alone: bool = False) -> Mask:
        """Unless it is to work ``alone``, it also hides what else Airflow knows to be secret."""
        if UNTRACED in references and not self._renders:
            return Blindfold()
        try:
            addresses = {self.value(each) for each in references if is_address(each)}
            values = {value for each in references if not is_address(each) for value in self._values(each)}
        except Exception:
            return Blindfold()
        if UNTRACED in references:
            values |= masking.known() - addresses
        return Mask(values, str if alone else masking.redacted, addresses)

    def _values(self, reference: str) -> Iterator[str]:
        name = reference.partition(":")[2]
        if reference.startswith(ALL_OF_CONNECTION):
            connection = BaseHook.get_connection(name)
            yield from _sensitive({"password": connection.password, "extra": connection.extra_dejson})
        elif reference.startswith(ALL_OF_VARIABLE):
            value = self._variable(name)
            yield from _sensitive({name: value})
            with contextlib.suppress(TypeError, ValueError):
                yield from _sensitive({name: json.loads(value)})
        elif reference != UNTRACED:
            yield (value := self.value(reference))
            # A job takes the password out of an extra, or out of a variable that is JSON.
            with contextlib.suppress(ValueError):
                yield from _sensitive(json.loads(value))


def _field(connection: Any, field: str) -> Any:
    name, _, key = field.partition(".")
    return connection.extra_dejson.get(key) if key else getattr(connection, name)


def _sensitive(value: object, hidden: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _sensitive(item, hidden or masking.is_sensitive(key))
    elif isinstance(value, list):
        for item in value:
            yield from _sensitive(item, hidden)
    elif hidden and isinstance(value, str):
        yield value
