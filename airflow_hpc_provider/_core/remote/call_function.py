"""Calls a job's function on its node, under any Python from 3.6 on.

    call_function.py NAME SOURCE_FILE SOURCE_DIR

NAME is ``module:name`` for a function to import, or else the name of the one that SOURCE_FILE defines.
The function may start ``sys.argv`` again, as distributed trainers do.
Such a process makes the same call, and gives no value.
"""

import base64
import codecs
import collections.abc
import contextlib
import datetime
import functools
import importlib
import importlib.machinery
import inspect
import io
import json
import os
import pickle
import re
import sys
import traceback
import types
from typing import Any, Dict, List, Tuple

#: Set if each param is a pickle, in base64.
PICKLED = "HPC_PICKLED_PARAMS"
#: Names the params that are moments in UTC, written as ``MOMENT``.
MOMENTS = "HPC_MOMENT_PARAMS"
MOMENT = "%Y-%m-%dT%H:%M:%S.%f+00:00"
#: JSON: whether the params hold ``references``, which ``params`` are pickles, and where a pickled ``value`` goes.
PICKLING = "HPC_PICKLING"
#: Set if the items of a list or dict are to be pickled one by one.
SPLIT = "HPC_PICKLE_ITEMS"
_LARGEST_JSON = 1024**2
_PICKLES = os.path.join(os.path.dirname(os.path.abspath(__file__)), "pickles.py")
# What the job's first process tells those that it starts.
_CALL = "HPC_FUNCTION_CALL"


@functools.lru_cache(None)
def compiled(source_file: str) -> Tuple[str, Any, Any]:
    """A folder that has it as a module, its text and its code. A warm process does this once for all its calls."""
    # The workers of a spawn or forkserver pool inherit sys.path, and import the module by its name.
    folder = os.path.abspath(source_file) + ".module"
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        os.symlink(os.path.join(os.pardir, os.path.basename(source_file)), os.path.join(folder, "hpc_job.py"))
    loader = importlib.machinery.SourceFileLoader("hpc_job", source_file)
    return folder, loader.get_source("hpc_job"), loader.source_to_code(loader.get_data(source_file), source_file)


def load(name: str, source_file: str) -> Any:
    module_name, _, path = name.rpartition(":")
    if module_name:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module_name))
    folder, text, code = compiled(source_file)
    sys.path.append(folder)
    module = sys.modules["hpc_job"] = types.ModuleType("hpc_job")
    # It goes with a pickled value that needs its classes.
    module.__hpc_source__ = text  # type: ignore[attr-defined]
    exec(code, module.__dict__)
    return getattr(module, name)


def _parameters(function: Any) -> List[inspect.Parameter]:
    """Empty if all can be given by name, which is far quicker to tell than what they are."""
    code = function.__code__ if type(function) is types.FunctionType and not function.__dict__ else None
    if code and not code.co_flags & inspect.CO_VARARGS and not getattr(code, "co_posonlyargcount", 0):
        return []
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


def call(function: Any, params: Dict[str, Any]) -> Any:
    """Every argument arrives by name, also those that the function takes only by position."""
    parameters = _parameters(function)
    args: List[Any] = []
    spreads = any(each.kind == each.VAR_POSITIONAL and each.name in params for each in parameters)
    for each in parameters:
        if each.kind == each.VAR_POSITIONAL:
            args.extend(params.pop(each.name, ()))
        elif each.name in params and (
            each.kind == each.POSITIONAL_ONLY or (spreads and each.kind == each.POSITIONAL_OR_KEYWORD)
        ):
            args.append(params.pop(each.name))
    result = function(*args, **params)
    if inspect.iscoroutine(result):
        return importlib.import_module("asyncio").new_event_loop().run_until_complete(result)
    return result


def plain(value: Any, is_argument: bool = False) -> Any:
    """Turn NumPy values and their like into what JSON can hold. Raises ``TypeError`` if something would be lost.

    Less is converted for an argument, since the function's code counts on its type.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, collections.abc.Mapping):
        mapping = {_key(key, is_argument): plain(item, is_argument) for key, item in value.items()}
        if len(mapping) < len(value):
            raise TypeError("two keys of a dict are the same as text")
        return mapping
    converted = value if type(value) in (list, tuple) else _converted(value, is_argument)
    if isinstance(converted, (list, tuple)):
        return [plain(item, is_argument) for item in converted]
    return converted if converted is value else plain(converted, is_argument)


def _key(key: Any, is_argument: bool) -> str:
    text = key if is_argument else plain(key)
    if not isinstance(text, str):
        raise TypeError(
            "a dict has a key of type {}, which would turn into text; write str(key), or use a list of pairs".format(
                type(key).__name__
            )
        )
    return text


def _converted(value: Any, is_argument: bool) -> Any:
    """One step towards JSON."""
    kind, numpy = type(value).__name__, sys.modules.get("numpy")
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    dtype = value.dtype if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) else None
    fields = getattr(value, "_fields", None) if isinstance(value, tuple) else getattr(dtype, "names", None)
    if fields and is_argument:
        raise TypeError("a {} would lose the names of its fields; use dicts".format(kind))
    _refuse_labels(value)
    if dtype is not None and (fields or dtype.kind in "mM") and isinstance(value, numpy.ndarray):  # type: ignore[union-attr]
        # tolist() gives tuples for records, and bare integers for nanoseconds.
        return list(value) if value.ndim else None if value[()] is value else value[()]
    if fields:
        return {name: value[at] for at, name in enumerate(fields)}
    if dtype is not None and dtype.kind == "m":
        raise TypeError('a timedelta64 would lose its unit; divide it by one, such as numpy.timedelta64(1, "s")')
    if dtype is not None and dtype.kind == "M" and isinstance(value.item(), int):
        return re.sub(r"\.0+$|(?<=\.\d{6})0+$", "", str(value))
    if isinstance(value, (str, int, float, list, tuple)):
        return value
    if isinstance(value, (set, frozenset)) and not is_argument:
        return list(value)
    for method in ("tolist", "__fspath__") + (() if is_argument else ("isoformat", "__float__")):
        if hasattr(value, method) and not isinstance(value, complex):
            converted = getattr(value, method)()
            if type(converted) is not type(value):
                return converted
    # The output of a mapped task is a lazy sequence.
    if (
        is_argument
        and hasattr(value, "__getitem__")
        and hasattr(value, "index")
        and not isinstance(value, (bytes, bytearray))
    ):
        return list(value)
    raise TypeError("a {} is not JSON".format(kind))


def _refuse_labels(value: Any) -> None:
    """By the attributes of pint, astropy, unyt and Brian; and of pandas, xarray and PyTorch."""

    def has(*names: str) -> bool:
        found = (getattr(value, name, None) for name in names)
        return any(each is not None and not inspect.isroutine(each) for each in found)

    kind = type(value).__name__
    # The unit of a date in pandas is only its precision.
    is_time = hasattr(value, "isoformat") or getattr(getattr(value, "dtype", None), "kind", None) == "M"
    if has("units", "unit", "dimensions") and not is_time:
        raise TypeError("a {} would lose its unit; give the number and the unit apart".format(kind))
    if has("axes", "dims", "columns") or any(each is not None for each in getattr(value, "names", None) or ()):
        raise TypeError("a {} would lose its labels; use its to_dict(), or tolist() for the bare values".format(kind))


def this_call(arguments: List[str]) -> Dict[str, Any]:
    """Takes ours out of ``sys.argv``, which is the function's to parse."""
    job: Dict[str, Any] = json.loads(os.environ.get(_CALL, "{}"))
    # A job that this job submits may inherit the variable.
    is_first = job.get("objectives") != os.environ["HPC_OBJECTIVES"]
    if is_first:
        job = {
            "objectives": os.environ["HPC_OBJECTIVES"],
            "arguments": arguments,
            "folder": os.getcwd(),
            "pickled": os.environ.pop(PICKLED, None),
            "pickling": json.loads(os.environ.pop(PICKLING, "{}")),
            "split": os.environ.pop(SPLIT, None),
            "moments": os.environ.pop(MOMENTS, "").split(),
        }
        os.environ[_CALL] = json.dumps(job)
    if arguments[:3] == job["arguments"]:
        del sys.argv[1:4]
    return dict(job, is_first=is_first)


@functools.lru_cache(None)
def _pickles() -> Any:
    """By its path, since the user's folders come first in ``sys.path``. Most jobs never need it."""
    module = types.ModuleType("hpc_pickles")
    importlib.machinery.SourceFileLoader(module.__name__, _PICKLES).exec_module(module)
    return module


def _folders(job: Dict[str, Any]) -> Tuple[str, str]:
    """The job's, and the stage's."""
    own = os.path.dirname(os.path.normpath(os.path.join(job["folder"], job["arguments"][2])))
    return own, os.path.dirname(os.path.dirname(own))


def unpickle(params: Dict[str, Any], job: Dict[str, Any], function: Any) -> bool:
    pickles, told = _pickles(), job["pickling"]
    module = sys.modules.get(getattr(function, "__module__", ""))
    arguments = pickles.Arguments(os.path.join(_folders(job)[0], "values"), module)
    for key, value in list(params.items()):
        try:
            decoded = arguments.decoded(value) if key in told.get("params", ()) else value
            params[key] = arguments.with_values(decoded, []) if told["references"] else decoded
        except pickles.Unreadable as error:
            print("airflow-hpc: the argument {!r} {}.".format(key, error), file=sys.stderr)
            return False
    return True


def as_pickle(result: Any, job: Dict[str, Any]) -> str:
    """The text of the objectives. One that begins with ! is a bad output: the function itself did its work."""
    pickles, told = _pickles(), job["pickling"]

    def keep(value: Any) -> Any:
        if told["value"] == pickles.KEPT:
            return pickles.keep(value, os.path.join(_folders(job)[1], pickles.KEPT), told["conn_id"])
        reference = pickles.keep(value, os.path.join(job["folder"], pickles.RETURNED), None, spread=False)
        return dict(reference, location=os.path.relpath(reference["location"], job["folder"]))

    try:
        if job["split"] and isinstance(result, (list, tuple)):
            return json.dumps([keep(item) for item in result])
        if job["split"] and isinstance(result, dict) and all(type(key) is str for key in result):
            return json.dumps({key: keep(item) for key, item in result.items()})
        return json.dumps(keep(result))
    except OSError as error:
        return "!the function's return value could not be stored ({}). Check the free space and the quota".format(error)
    except Exception as error:
        return (
            "!the function's return value cannot be pickled ({!s:.300}). Return objects whose classes are defined at "
            "the top of a module, and that hold no open file or lambda".format(error)
        )


def as_json(result: Any, job: Dict[str, Any]) -> str:
    """Likewise. What JSON cannot hold is kept as a pickle, since it may have taken hours."""
    try:
        text = json.dumps(plain(result))
        if len(text) <= _LARGEST_JSON:
            return text
        why = "it is too large for XCom: {:,} bytes of JSON, where the limit is 1 MiB".format(len(text))
    except (TypeError, ValueError, RecursionError) as error:
        why = str(error)
    text = "!the function's return value cannot be sent back as JSON ({:.300}). ".format(why)
    stage = _folders(job)[1]
    # Any other folder goes with its node.
    if os.path.exists(os.path.join(stage, "origin.json")):
        with contextlib.suppress(Exception):
            reference = _pickles().keep(result, os.path.join(stage, _pickles().KEPT), None)
            text += "It is kept, as a pickle, in {}. ".format(reference["location"])
    return text + 'Give the job serializer="pickle", or return numbers, text, lists and dicts'


def main(job: Dict[str, Any]) -> int:
    name, source_file, source_dir = job["arguments"]
    sys.path[:1] = [source_dir, job["folder"]]
    # In the C locale of a batch job, Python 3.6 cannot print an accent.
    if codecs.lookup(sys.stdout.encoding).name == "ascii":
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8", "backslashreplace", write_through=True)
        sys.stderr = io.TextIOWrapper(sys.stderr.buffer, "utf-8", "backslashreplace", write_through=True)
    with open(os.environ["HPC_PARAMS"], "rb", 0) as source:
        params = json.loads(source.read().decode())
    try:
        sys.dont_write_bytecode = True
        if job["pickled"]:
            params = {key: pickle.loads(base64.b64decode(value)) for key, value in params.items()}
        for key in job["moments"]:
            params[key] = datetime.datetime.strptime(params[key], MOMENT).replace(tzinfo=datetime.timezone.utc)
        function = load(name, source_file)
        if job["pickling"] and not unpickle(params, job, function):
            return 1
        result = call(function, params)
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        # Now, since the other ranks fail as soon as this one's sockets close, and may be quicker to exit.
        with contextlib.suppress(KeyError, OSError):
            os.symlink(os.environ["RANK"], os.environ["HPC_FIRST_FAILURE"])
        return 1
    if result is None or not job["is_first"] or job["objectives"] == os.devnull:
        return 0
    text = as_pickle(result, job) if job["pickling"].get("value") else as_json(result, job)
    with open(os.environ["HPC_OBJECTIVES"], "wb") as file:
        file.write(text.encode())
    return 0


if __name__ == "__main__":
    sys.exit(main(this_call(sys.argv[1:])))
