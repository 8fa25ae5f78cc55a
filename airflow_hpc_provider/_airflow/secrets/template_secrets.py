"""Finds out where the secrets came from that a task's templates put in, so that a trigger can mask them too."""

from collections.abc import Callable
from typing import Any

from airflow_hpc_provider._airflow.compat import masking
from airflow_hpc_provider._airflow.secrets.vault import ALL_OF_CONNECTION, ALL_OF_VARIABLE, AirflowVault
from airflow_hpc_provider._core.model.secrets import UNTRACED, Blindfold


class _Tap:
    """Stands in for a template's ``conn``, ``var.value`` or ``var.json``, and notes what is asked of it."""

    def __init__(self, accessor: Any, prefix: str, noted: set[str]) -> None:
        self.__accessor, self.__prefix, self.__noted = accessor, prefix, noted

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "jinja_")):
            raise AttributeError(name)
        value = getattr(self.__accessor, name)
        self.__noted.add(self.__prefix + name)
        return value

    def get(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = self.__accessor.get(name, *args, **kwargs)
        self.__noted.add(self.__prefix + name)
        return value


def sources(rendered: object, context: Any, render: Callable[[Any], object]) -> set[str]:
    """Empty unless Airflow finds a secret in the ``rendered`` text. Then it is rendered once more, under watch."""
    text, noted = str(rendered), set[str]()
    if masking.redacted(text) == text:
        return noted
    variables = {kind: _Tap(each, ALL_OF_VARIABLE, noted) for kind, each in context.get("var", {}).items()}
    render({**context, "conn": _Tap(context.get("conn"), ALL_OF_CONNECTION, noted), "var": variables})
    vault = AirflowVault(renders=True)
    # A template may ask, with a default, for one that does not exist.
    noted = {each for each in noted if not isinstance(vault.mask([each]), Blindfold)}
    # A macro can fetch a secret by itself.
    rest = vault.mask(sorted(noted), alone=True).text(text)
    return noted if rest is not None and masking.redacted(rest) == rest else {UNTRACED}
