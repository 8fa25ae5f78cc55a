"""Finds the references among a function's arguments, and pickles those arguments that JSON would change."""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow_hpc_provider._core.remote.pickles import PROTOCOL, is_reference, type_name

_SCALARS = (type(None), bool, int, float, str)
#: So many bytes of an argument travel in a job's definition, of which each job has its own.
INLINE = 16 * 1024


class Reference(NamedTuple):
    location: str
    size: int
    conn_id: str | None
    kind: str

    @property
    def sha256(self) -> str:
        return self.location.rpartition("/")[2].removesuffix(".pickle")


class Pickled(NamedTuple):
    data: bytes
    kind: str
    #: The classes and functions that it needs from the function's own module.
    names: frozenset[str]


def without_references(value: Any, found: list[Reference], above: tuple[int, ...] = ()) -> Any:
    """Each is added to ``found``, and leaves only a mark of its content, so that its place is no part of a job."""
    if type(value) in _SCALARS:
        return value
    if is_reference(value):
        conn_id = value.get("conn_id") and str(value["conn_id"])
        found.append(one := Reference(str(value.get("location")), value["size"], conn_id, str(value["type"])))
        return {"serializer": "pickle", "type": one.kind, "size": one.size, "sha256": one.sha256}
    if isinstance(value, Sequence) and type(value).__module__.startswith("airflow."):
        # The output of a mapped task is fetched as it is read.
        value = list(value)
    if type(value) not in (dict, list, tuple) or id(value) in above:
        return value
    items, inner = list(value.values() if type(value) is dict else value), (*above, id(value))
    new = [item if type(item) in _SCALARS else without_references(item, found, inner) for item in items]
    if all(one is other for one, other in zip(items, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def is_small_json(value: Any) -> bool:
    """Whether it comes out of JSON just as it went in, and fits in a job's definition."""
    level, room = [value], INLINE
    for _ in range(16):
        below: list[Any] = []
        for each in level:
            kind = type(each)
            room -= 2 + (len(each) if kind in (str, list, dict) else each.bit_length() if kind is int else 0)
            if room < 0 or (kind not in (*_SCALARS, list, dict)) or (kind is dict and set(map(type, each)) - {str}):
                return False
            below += [*each, *each.values()] if kind is dict else each if kind is list else ()
        if not (level := below):
            return True
    return False


def pickled(value: Any, module: str | None) -> Pickled:
    """``module`` is that of the function. The same value gives the same bytes in each try, or its job would change."""
    pickler = _Pickler(file := io.BytesIO(), module)
    pickler.dump(value)
    return Pickled(file.getvalue(), type_name(value), frozenset(pickler.names))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, module: str | None) -> None:
        super().__init__(file, PROTOCOL)
        self._module, self.names = module, set[str]()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        # The order of a set of texts differs from process to process.
        if kind in (set, frozenset) and value and set(map(type, value)) == {str}:
            return kind.__name__, sorted(value)
        if not isinstance(value, type | types.FunctionType):
            return None
        module, name = str(value.__module__), value.__qualname__
        if module == self._module and "<" not in name:
            self.names.add(name.partition(".")[0])
            return "own", name
        if module.partition(".")[0] in ("__main__", "airflow") or module.startswith("unusual_prefix_"):
            raise pickle.PicklingError(f"{name} is defined where a node cannot import it")
        return None
