"""Turns a Python function into source that runs by itself on a node."""

import ast
import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from airflow_hpc_provider._core.model.specs import MAX_PARAMS
from airflow_hpc_provider._core.model.units import show_size
from airflow_hpc_provider._core.remote.call_function import plain
from airflow_hpc_provider._core.sources.definitions import FUNCTIONS, REMEDY, portable
from airflow_hpc_provider._core.sources.excerpt import Excerpt
from airflow_hpc_provider.exceptions import InvalidStage

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class Shipped(NamedTuple):
    #: ``module:name`` when it is imported on the node, and then it has no source.
    name: str
    source: bytes


class WithNames(NamedTuple):
    """A function whose arguments need these classes of its module."""

    function: object
    names: frozenset[str]


def ship(function: object, source_dir: Path | None) -> Shipped:
    function, names = function if isinstance(function, WithNames) else (function, frozenset[str]())
    if isinstance(function, str):
        if not _REFERENCE.fullmatch(function) or function.startswith("__main__:"):
            raise InvalidStage(f'function {function!r} must name an importable module, as in "package.module:name".')
        return Shipped(function, b"")
    if not inspect.isfunction(function):
        raise InvalidStage(f"function must be defined with def, but is a {type(function).__name__}. Or {REMEDY}.")
    name = function.__name__
    if name == "<lambda>":
        raise InvalidStage("A lambda cannot be sent to the cluster. Define the function with def.")
    if source_dir and (reference := _reference(function, source_dir)):
        return Shipped(reference, b"")
    if hasattr(function, "__wrapped__"):
        raise InvalidStage(f"The decorator of {name}() cannot be sent to the cluster. Remove it, or {REMEDY}.")
    if captured := [each for each in function.__code__.co_freevars if each != name]:
        raise InvalidStage(
            f"{name}() is a closure over {', '.join(captured)}, which will not exist on the cluster. Pass the "
            "values as arguments, through params."
        )
    defined, source = _definition(function)
    return Shipped(defined, Excerpt(function, source_dir).around(defined, source, names).encode())


def encode_params(params: dict[str, Any]) -> str:
    try:
        text = json.dumps(plain(params, is_argument=True)) if params else "{}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidStage(
            f'params must be JSON values: {error}. Give a function serializer="pickle" for anything '
            "else, or pass it as a file, in inputs."
        ) from None
    if len(text) > MAX_PARAMS:
        raise InvalidStage(f"params is larger than {show_size(MAX_PARAMS)}. Pass the bulk as a file, in inputs.")
    return text


def _reference(function: Any, source_dir: Path) -> str | None:
    """A function that lives in the shipped folder is imported there, with all that its module defines."""
    # Under @task the module's name stands for a task, not for the function.
    if inspect.unwrap(function).__globals__.get(function.__name__, function) is not function:
        return None
    function = inspect.unwrap(function)
    file = Path(function.__code__.co_filename).resolve()
    # Airflow loads DAG files under made-up names, and a node has no Airflow to import them with.
    if not file.is_relative_to(source_dir) or function.__module__.startswith(("__main__", "unusual_prefix_")):
        return None
    module = ".".join(file.relative_to(source_dir).with_suffix("").parts).removesuffix(".__init__")
    reference = f"{module}:{function.__qualname__}"
    return reference if _REFERENCE.fullmatch(reference) else None


def _definition(function: Any) -> tuple[str, str]:
    """The name that it is defined under, and its source."""
    try:
        text = inspect.getsource(function)
        # Nesting it keeps a multi-line string as it is, which dedenting would not.
        text = f"if True:\n{text}" if text[0].isspace() else text
        definition = next(node for node in ast.walk(ast.parse(text)) if isinstance(node, FUNCTIONS))
    except (OSError, SyntaxError):
        raise InvalidStage(
            f"The source of {function.__name__}() cannot be read. Define it in a file, or {REMEDY}."
        ) from None
    definition.decorator_list = []
    return definition.name, portable(definition, text)
