"""Writes a statement of the user's as text that an older Python can run, and finds the globals that it uses."""

import ast
import symtable
from collections.abc import Iterator

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
REMEDY = 'put it in a module, and pass "module:name" with source_dir'


def portable(statement: ast.stmt, text: str) -> str:
    """``text`` is what the statement was parsed from. A job's digest covers the result, so it must never change."""
    statement = _KeepFStrings(text).visit(statement)
    # Annotations may name the module's imports, or use syntax that the node's Python lacks.
    for node in ast.walk(statement):
        if isinstance(node, FUNCTIONS):
            node.returns = None
            for each in _own_statements(node):
                if isinstance(each, ast.AnnAssign):
                    each.annotation = ast.Constant(None)
        elif isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(statement, ast.AnnAssign):
        statement.annotation = ast.Constant(None)
    return ast.unparse(statement)


def global_symbols(source: str) -> Iterator[symtable.Symbol]:
    tables = [symtable.symtable(source, "function", "exec")]
    for table in tables:
        yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
        tables += table.get_children()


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
