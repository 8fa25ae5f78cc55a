"""Cuts out of a function's module what the function uses: helpers, classes, constants and imports."""

import ast
import builtins
import contextlib
import copy
import inspect
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_hpc_provider._core.sources.definitions import FUNCTIONS, REMEDY, global_symbols, portable
from airflow_hpc_provider.exceptions import InvalidStage

_IMPORTS = ast.Import | ast.ImportFrom
_SCOPES = FUNCTIONS | ast.ClassDef | ast.Lambda | ast.comprehension
_LARGEST_CONSTANT = 1024**2


class Excerpt:
    def __init__(self, function: Any, source_dir: Path | None) -> None:
        self._function, self._source_dir = function, source_dir
        self._values: dict[str, Any] = function.__globals__
        #: Each statement, after the line that it came from. Constants come first.
        self._parts: set[tuple[float, str]] = set()

    def around(self, name: str, source: str, also: Iterable[str] = ()) -> str:
        """A module that holds ``source``, which defines ``name``, and the names ``also``. It may be just that."""
        nested = "." in self._function.__qualname__
        self._parts.add((math.inf if nested else self._function.__code__.co_firstlineno, source))
        seen, assigned, sources = {name, "__name__"}, set(dir(builtins)), [source, *sorted(also)]
        for text in sources:
            for symbol in global_symbols(text):
                used = symbol.get_name()
                if symbol.is_assigned() or symbol.is_imported():
                    assigned.add(used)
                # A name that the module defines is not the builtin of that name: from numpy import sum.
                if used not in seen and used in self._values:
                    parts = set(self._parts_for(used)) - self._parts
                    self._parts |= parts
                    sources += (part for _, part in sorted(parts))
                seen.add(used)
        if undefined := sorted(seen - assigned - self._values.keys()):
            raise self._refusal(undefined[0], "is not defined")
        return "".join(f"{text}\n" for _, text in sorted(self._parts))

    def _parts_for(self, name: str) -> Iterator[tuple[int, str]]:
        value, statements = self._values[name], self._statements.get(name, [])
        imports = [node for each in statements for node in ast.walk(each) if isinstance(node, _IMPORTS)]
        imported = bool(statements) and all(isinstance(each, _IMPORTS | ast.Try) for each in statements)
        absent = next(filter(self._stays_behind, map(_module_of, imports)), None) if imported else None
        if name.startswith("__") and not statements:
            raise self._refusal(name, "describes the file that stays here")
        if (absent or not imported) and (literal := _literal(value)):
            if len(literal) > _LARGEST_CONSTANT:
                raise self._refusal(name, "is over 1 MiB, so belongs in a file in inputs")
            yield 0, f"{name} = {literal}"
            return
        if absent:
            raise self._refusal(name, f"comes from {absent}, which the cluster will not have")
        if not imported:
            if len(statements) != 1 or not isinstance(statements[0], _SCOPES | ast.Assign | ast.AnnAssign):
                raise self._refusal(name, "is not made by one def, class, assignment or import of that name")
            if line := self._changed_at(name, value):
                raise self._refusal(name, f"is changed after it is made, in line {line}")
        for statement in statements:
            yield statement.lineno, portable(self._with_lazy_annotations(copy.deepcopy(statement)), self._text)

    def _refusal(self, name: str, why: str) -> InvalidStage:
        return InvalidStage(
            f"{self._function.__name__}() needs {name} from its module, but it {why}. Import or define it inside "
            f"the function that uses it, pass it through params, or {REMEDY}."
        )

    @cached_property
    def _text(self) -> str:
        return "".join(inspect.findsource(self._function)[0])

    @cached_property
    def _tree(self) -> ast.Module:
        return ast.parse(self._text)

    @cached_property
    def _statements(self) -> dict[str, list[ast.stmt]]:
        found: dict[str, list[ast.stmt]] = {}
        for name, statement in dict.fromkeys(_bindings(self._tree, None)):
            found.setdefault(name, []).append(statement)
        return found

    def _stays_behind(self, module: str) -> bool:
        """Airflow, and the user's own modules unless source_dir has them. The node is taken to have the others."""
        package = module.partition(".")[0]
        if package in ("", "airflow", "airflow_hpc_provider"):
            return True
        loaded = sys.modules.get(package)
        place = next(iter(getattr(loaded, "__path__", ())), None) or getattr(loaded, "__file__", None)
        if not place or package in sys.stdlib_module_names:
            return False
        folder = Path(place).resolve().parent
        beside = Path(self._function.__code__.co_filename).resolve().is_relative_to(folder)
        return beside and folder != self._source_dir and not folder.name.endswith("-packages")

    def _changed_at(self, name: str, value: object) -> int | None:
        """Making it again on the node would not repeat the change. A decorator may fill a container from anywhere."""
        for node in ast.walk(self._tree) if isinstance(value, dict | list | set) else _outer_nodes(self._tree):
            targets = [each for each in getattr(node, "decorator_list", ()) if not isinstance(each, ast.Name)]
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                targets.append(node.value.func)
            elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                targets.append(node)
            for target in targets:
                if ast.unparse(target).startswith((f"{name}.", f"{name}[")) and not isinstance(value, logging.Logger):
                    return int(target.lineno)
        return None

    def _with_lazy_annotations(self, statement: ast.stmt) -> ast.stmt:
        """A class keeps its annotations, but those that Python put off may name what is not yet, or never, there."""
        if "annotations" in self._statements:
            for node in ast.walk(statement):
                if isinstance(node, ast.AnnAssign):
                    names = {each.id for each in ast.walk(node.annotation) if isinstance(each, ast.Name)}
                    if not all(map(self._made_before(statement.lineno).__contains__, names)):
                        node.annotation = ast.Constant(ast.unparse(node.annotation))
        return statement

    def _made_before(self, line: int) -> set[str]:
        earlier = {name for name, statements in self._statements.items() if statements[0].lineno < line}
        return earlier & self._values.keys() | set(dir(builtins))


def _bindings(node: ast.AST, statement: Any) -> Iterator[tuple[str, ast.stmt]]:
    """Each global name with a statement that binds it. An import is cut down to that name."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _IMPORTS):
            for alias in child.names:
                alone = copy.copy(child)
                alone.names = [alias]
                yield alias.asname or alias.name.partition(".")[0], alone
        elif isinstance(child, FUNCTIONS | ast.ClassDef):
            yield child.name, child
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, statement
        elif isinstance(child, ast.Try) and all(isinstance(each, _IMPORTS) for each in child.body):
            # Which of its imports works is for the node to find out.
            yield from ((name, child) for name, _ in _bindings(child, child))
        elif not isinstance(child, _SCOPES):
            yield from _bindings(child, child if isinstance(child, ast.stmt) else statement)


def _outer_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _outer_nodes(child)


def _module_of(node: ast.Import | ast.ImportFrom) -> str:
    return node.names[0].name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")


def _literal(value: object) -> str | None:
    """The text of plain data, which is the same in every process."""

    def text(item: Any) -> str:
        kind = type(item)
        if kind is float and not math.isfinite(item):
            return f"float('{item}')"
        if item is None or kind in (bool, int, float, str, bytes):
            return repr(item)
        if kind is dict:
            return "{" + ", ".join(f"{text(key)}: {text(each)}" for key, each in item.items()) + "}"
        if kind in (set, frozenset):
            return f"{kind.__name__}([{', '.join(sorted(map(text, item)))}])"
        if kind in (list, tuple):
            return ("[{}]" if kind is list else "({})").format("".join(f"{text(each)}, " for each in item))
        raise TypeError

    with contextlib.suppress(TypeError, RecursionError):
        return text(value)
    return None
