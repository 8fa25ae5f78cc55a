"""Turns a Python function into source that runs by itself on a node."""

import ast
import builtins
import inspect
import json
import re
import symtable
from collections.abc import Iterator
from datetime import date
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from airflow_hpc_provider.exceptions import InvalidStage

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_ELSE = 'put it in a module, and pass "module:name" with source_dir'


class Shipped(NamedTuple):
    #: ``module:name`` when it is imported on the node, and then it has no source.
    name: str
    source: bytes


def ship(function: object, source_dir: Path | None) -> Shipped:
    if isinstance(function, str):
        if not _REFERENCE.fullmatch(function) or function.startswith("__main__:"):
            raise InvalidStage(f'function {function!r} must name an importable module, as in "package.module:name".')
        return Shipped(function, b"")
    if not inspect.isfunction(function):
        raise InvalidStage(f"function must be defined with def, but is a {type(function).__name__}. Or {_ELSE}.")
    name = function.__name__
    if name == "<lambda>":
        raise InvalidStage("A lambda cannot be sent to the cluster. Define the function with def.")
    if source_dir and (reference := _reference(function, source_dir)):
        return Shipped(reference, b"")
    if hasattr(function, "__wrapped__"):
        raise InvalidStage(f"The decorator of {name}() cannot be sent to the cluster. Remove it, or {_ELSE}.")
    if captured := [each for each in function.__code__.co_freevars if each != name]:
        raise InvalidStage(
            f"{name}() is a closure over {', '.join(captured)}, which will not exist on the cluster. Pass the "
            "values as arguments, through params."
        )
    definition = _definition(function)
    source = ast.unparse(definition)
    symbols = list(_global_symbols(symtable.symtable(source, name, "exec")))
    # A name that the module defines is not the builtin of that name: from numpy import sum.
    known = {*dir(builtins), *(each.get_name() for each in symbols if each.is_assigned())} - function.__globals__.keys()
    if outside := sorted({each.get_name() for each in symbols} - known - {definition.name, "__name__"}):
        raise InvalidStage(
            f"{name}() uses {', '.join(outside)} from its module, which will not exist on the cluster. Import or "
            f"define them inside the function, pass them through params, or {_ELSE}."
        )
    return Shipped(definition.name, f"{source}\n".encode())


def encode_params(params: dict[str, Any]) -> str:
    try:
        return json.dumps(params, default=_plain) if params else "{}"
    except (TypeError, ValueError) as error:
        raise InvalidStage(f"params must be JSON values: {error}. Pass anything else as a file, in inputs.") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, PurePath):
        return str(value)
    # The output of a mapped task is a lazy sequence.
    if hasattr(value, "__getitem__") and hasattr(value, "index") and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not one")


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


def _definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef:
    try:
        text = inspect.getsource(function)
        # Nesting it keeps a multi-line string as it is, which dedenting would not.
        text = f"if True:\n{text}" if text[0].isspace() else text
        tree = _KeepFStrings(text).visit(ast.parse(text))
    except (OSError, SyntaxError):
        raise InvalidStage(
            f"The source of {function.__name__}() cannot be read. Define it in a file, or {_ELSE}."
        ) from None
    kinds = ast.FunctionDef | ast.AsyncFunctionDef
    definition = next(node for node in ast.walk(tree) if isinstance(node, kinds))
    definition.decorator_list = []
    # Annotations may name the module's imports, or use syntax that the node's Python lacks.
    for node in ast.walk(definition):
        if isinstance(node, kinds):
            node.returns = None
            for statement in _own_statements(node):
                if isinstance(statement, ast.AnnAssign):
                    statement.annotation = ast.Constant(None)
        elif isinstance(node, ast.arg):
            node.annotation = None
    return definition


def _own_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Not those of a class within, whose annotations a dataclass needs."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.ClassDef):
            yield child
            yield from _own_statements(child)


class _KeepFStrings(ast.NodeTransformer):
    """From 3.12 on, unparse may nest an f-string's quotes in a way that older Pythons cannot read."""

    def __init__(self, text: str) -> None:
        self._text = text

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        written = str(ast.get_source_segment(self._text, node))
        return ast.Name(f"({written})" if "\n" in written else written)


def _global_symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_symbols(child)
