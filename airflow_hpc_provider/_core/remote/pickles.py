"""Writes a function's value as a pickle, and reads those among its arguments, under any Python from 3.6 on.

A value's file is named by its SHA-256. It holds the pickle, then JSON with the source of the user's modules whose
classes that names, and then the length of the JSON in ten digits. So ``pickle.load`` alone reads most values.
"""

import base64
import contextlib
import functools
import hashlib
import io
import json
import os
import pickle
import sys
import types
import uuid
from typing import IO, Any, Dict, List, Optional

# The newest that Python 3.6 reads.
PROTOCOL = 4
#: Where values go: in the stage folder or, if there is none that lasts, in the job's working folder.
KEPT, RETURNED = "values", "hpc-values"
_OWN, _DIGITS = "hpc_job", 10


class Unreadable(Exception):
    """The text completes a sentence that begins with the argument's name."""


def is_reference(value: Any) -> bool:
    is_marked = type(value) is dict and type(value.get("serializer")) is str and value["serializer"] == "pickle"
    return is_marked and "type" in value and type(value.get("size")) is int


def type_name(value: Any) -> str:
    module = str(type(value).__module__)
    is_plain = module in ("builtins", "__main__") or module.startswith((_OWN, "unusual_prefix_"))
    return ("" if is_plain else module.partition(".")[0] + ".") + type(value).__qualname__


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.sha, self.names_ours = file, hashlib.sha256(), False

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.sha.update(data)
        self.names_ours = self.names_ours or _OWN.encode() in data


def keep(value: Any, folder: str, conn_id: Optional[str], *, spread: bool = True) -> Dict[str, Any]:
    """Gives the reference. With ``spread``, the files of a million jobs do not all lie in one folder."""
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, ".{}.part".format(uuid.uuid4().hex))
    try:
        with open(draft, "wb") as file:
            writer = _Hashing(file)
            pickle.Pickler(writer, PROTOCOL).dump(value)
            sources = json.dumps(_own_sources() if writer.names_ours else {}, sort_keys=True).encode()
            writer.write(sources + b"%010d" % len(sources))
            file.flush()
            os.fsync(file.fileno())
            size, name = file.tell(), writer.sha.hexdigest()
        place = os.path.join(folder, name[:2] if spread else "", name + ".pickle")
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.chmod(draft, 0o400)
        # Another job's equal value may have been handed on, with its time.
        if not os.path.exists(place) or os.path.getsize(place) != size:
            os.rename(draft, place)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return {"serializer": "pickle", "type": type_name(value), "location": place, "size": size, "conn_id": conn_id}


def _own_sources() -> Dict[str, str]:
    sources = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(_OWN) and hasattr(module, "__hpc_source__"):
            sources[name] = module.__hpc_source__
    return sources


class Arguments:
    """``folder`` has the files of the values that the worker has found to be the user's own."""

    def __init__(self, folder: str, module: Any) -> None:
        self._folder, self._module = folder, module

    def decoded(self, param: Dict[str, Any]) -> Any:
        """A param that the worker has pickled."""
        if "base64" not in param:
            return self._from_file(param, has_sources=False)
        return self._unpickled(io.BytesIO(base64.b64decode(param["base64"])), param, {})

    def with_values(self, value: Any, seen: List[int]) -> Any:
        """Each reference within it is replaced by its object. The rest stays the very same."""
        if is_reference(value) and "sha256" in value:
            return self._from_file(value, has_sources=True)
        if type(value) not in (dict, list, tuple) or id(value) in seen:
            return value
        items = list(value.values() if type(value) is dict else value)
        new = [self.with_values(item, [*seen, id(value)]) for item in items]
        if all(one is other for one, other in zip(items, new)):  # noqa: B905
            return value
        return dict(zip(value, new)) if type(value) is dict else type(value)(new)  # noqa: B905

    def _from_file(self, reference: Dict[str, Any], has_sources: bool) -> Any:
        """Equal values share a file, but each argument is an object of its own."""
        sha, sources = hashlib.sha256(), {}
        try:
            with open(os.path.join(self._folder, os.path.basename(reference["sha256"]) + ".pickle"), "rb") as file:
                for chunk in iter(functools.partial(file.read, 1024**2), b""):
                    sha.update(chunk)
                if sha.hexdigest() != reference["sha256"]:
                    raise Unreadable("has been changed since it was written. Run the task that returned it again")
                if has_sources:
                    file.seek(-_DIGITS, os.SEEK_END)
                    length = int(file.read())
                    file.seek(-_DIGITS - length, os.SEEK_END)
                    sources = json.loads(file.read(length).decode())
                file.seek(0)
                return self._unpickled(file, reference, sources)
        except OSError as error:
            raise Unreadable("cannot be read, and may have been purged: {}".format(error)) from None

    def _unpickled(self, file: IO[bytes], reference: Dict[str, Any], sources: Dict[str, str]) -> Any:
        try:
            return _Unpickler(file, self._module, sources).load()
        except ImportError as error:
            raise Unreadable(
                "holds a {}, which needs the module {}, and {} cannot import that ({}). Add its package to the job's "
                "requirements, or its folder to source_dir".format(reference["type"], error.name, sys.executable, error)
            ) from None
        except Exception as error:
            raise Unreadable(
                "holds a {} that cannot be unpickled here ({}: {}). Use the versions of Python and of the packages "
                "that it was made with".format(reference["type"], type(error).__name__, error)
            ) from None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], module: Any, sources: Dict[str, str]) -> None:
        super().__init__(file)
        self._module, self._sources = module, sources

    def persistent_load(self, pid: Any) -> Any:
        kind, content = pid
        if kind == "own":
            return functools.reduce(getattr, content.split("."), self._module)
        return set(content) if kind == "set" else frozenset(content)

    def find_class(self, module: str, name: str) -> Any:
        if module in self._sources:
            # If this function has the class too, its isinstance() must hold.
            own = getattr(sys.modules.get(_OWN), name.partition(".")[0], None)
            module = _OWN if getattr(own, "__module__", None) == _OWN else _module_of(self._sources[module])
        return super().find_class(module, name)


def _module_of(source: str) -> str:
    """Its name, once it has been run."""
    name = "{}_{}".format(_OWN, hashlib.sha256(source.encode()).hexdigest()[:12])
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__hpc_source__ = source  # type: ignore[attr-defined]
        exec(compile(source, "<the module of an earlier task>", "exec"), vars(module))
    return name
