"""Calls a job's function on its node, under any Python from 3.6 on.

    call_function.py NAME SOURCE_FILE SOURCE_DIR

NAME is ``module:name`` for a function to import, or else the name of the one that SOURCE_FILE defines.
"""

import base64
import codecs
import contextlib
import functools
import importlib
import importlib.machinery
import inspect
import io
import json
import os
import pickle
import sys
import traceback
import types
from typing import Any, Dict, List

#: Set if each param is a pickle, in base64.
PICKLED = "HPC_PICKLED_PARAMS"


def load(name: str, source_file: str) -> Any:
    module_name, _, path = name.rpartition(":")
    if module_name:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module_name))
    # The workers of a spawn or forkserver pool inherit sys.path, and import the module by its name.
    folder = os.path.abspath(source_file) + ".module"
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        os.symlink(os.path.join(os.pardir, os.path.basename(source_file)), os.path.join(folder, "hpc_job.py"))
    sys.path.append(folder)
    module = sys.modules["hpc_job"] = types.ModuleType("hpc_job")
    importlib.machinery.SourceFileLoader("hpc_job", source_file).exec_module(module)
    return getattr(module, name)


def call(function: Any, params: Dict[str, Any]) -> Any:
    """Every argument arrives by name, also those that the function takes only by position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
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


def plain(value: Any) -> Any:
    """Turn NumPy values and their like into what JSON can hold, keys included."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [plain(item) for item in value]
    for method in ("tolist", "isoformat", "__fspath__", "__float__"):
        if hasattr(value, method) and not isinstance(value, complex):
            converted = getattr(value, method)()
            if type(converted) is not type(value):
                return plain(converted)
    raise TypeError("a {} is not JSON".format(type(value).__name__))


def main(name: str, source_file: str, source_dir: str) -> int:
    sys.path[:1] = [source_dir, os.getcwd()]
    del sys.argv[1:]
    # In the C locale of a batch job, Python 3.6 cannot print an accent.
    if codecs.lookup(sys.stdout.encoding).name == "ascii":
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8", "backslashreplace", write_through=True)
        sys.stderr = io.TextIOWrapper(sys.stderr.buffer, "utf-8", "backslashreplace", write_through=True)
    with open(os.environ["HPC_PARAMS"], encoding="utf-8") as file:
        params = json.load(file)
    try:
        sys.dont_write_bytecode = True
        if os.environ.pop(PICKLED, None):
            params = {key: pickle.loads(base64.b64decode(value)) for key, value in params.items()}
        result = call(load(name, source_file), params)
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    if result is None:
        return 0
    try:
        text = json.dumps(plain(result))
    except (TypeError, ValueError, RecursionError) as error:
        # The function did its work, so this is a bad output rather than an error exit.
        text = "!the function's return value cannot be sent back ({}). ".format(error)
        text += "Return numbers, text, lists and dicts, or write a file and list it in outputs"
    with open(os.environ["HPC_OBJECTIVES"], "w", encoding="utf-8") as file:
        file.write(text)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
