"""sbatch's options: those that we give, and those that a script's directives hold."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import mebibytes, minutes, parse_memory
from airflow_hpc_provider._core.schedulers.batch.directives import Directive, Syntax, without
from airflow_hpc_provider.exceptions import InvalidStage

_IN_THE_FOLDER = "the logs are in the stage folder; put it in a script to keep your own"
SYNTAX = Syntax(
    lead="Slurm's --",
    prefix="#SBATCH",
    option=r"(--[^=]+|-[A-Za-z])=?(.*)",
    # Other schedulers' directives, and those of burst buffers.
    others=("#PBS", "#BSUB", "#DW", "#BB"),
    aliases={
        **{"-A": "account", "-a": "array", "-c": "cpus-per-task", "-D": "chdir", "-e": "error", "-G": "gpus"},
        **{"-J": "job-name", "-M": "clusters", "-N": "nodes", "-n": "ntasks", "-o": "output", "-p": "partition"},
        **{"-t": "time", "-W": "wait", "cluster": "clusters", "tasks-per-node": "ntasks-per-node"},
        **{"-d": "dependency", "-x": "exclude"},
    },
    abbreviates=True,
    # sbatch lets an option override only itself, and refuses the others.
    same={
        "nodes": ("nodes",),
        "tasks_per_node": ("ntasks-per-node",),
        "cpus": ("cpus-per-task", "cpus-per-gpu"),
        "gpus": ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
        "memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
        "walltime": ("time",),
        "queue": ("partition",),
        "account": ("account",),
    },
    unwatchable={"wait": "the task already waits for the job", "test-only": "no job would run", "wrap": "use command"},
    ours={
        "array": "give the stage one job for each element, or put the array in a script",
        "chdir": "use working_dir",
        "hold": "use policy.max_concurrent",
        **dict.fromkeys(["output", "error"], _IN_THE_FOLDER),
        **dict.fromkeys(["parsable", "quiet"], "we read sbatch's usual reply"),
    },
)
_SAME = SYNTAX.same


def settings(header: tuple[str, ...] | None, request: Request) -> dict[str, str]:
    """A script's directives under its job's options, by long name."""
    return {each.key: each.value for each in _read(header)} | {
        key: _text(value) for key, value in _given(request).items()
    }


def admit(header: tuple[str, ...] | None, request: Request) -> tuple[tuple[str, ...] | None, Request]:
    """Drop the directives that the request overrides, and spell out memory and time, so that a retry can raise them."""
    given = _given(request)
    SYNTAX.refuse(settings(header, request), in_script=header is not None)
    for key, value in given.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            raise InvalidStage(f'resources.options takes sbatch\'s long options, such as "qos", not {key!r}.')
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]", _text(value)):
            raise InvalidStage(f"resources.options[{key!r}] must be one line of text, a number, or True.")
    asked = {
        key for name, keys in _SAME.items() if getattr(request, name) is not None or _asks(given, keys) for key in keys
    }
    overridden = [
        each for each in _read(header) if each.key in asked or (each.key == "ntasks" and "ntasks-per-node" in asked)
    ]
    if others := [
        item for each in overridden if each.key == "gres" for item in each.value.split(",") if not _is_gpu(item)
    ]:
        given.setdefault("gres", others)
    header, request = header and without(header, overridden), replace(request, options=given)
    found, memory = settings(header, request), request.memory
    if found.get("clusters") == "all":
        raise InvalidStage("Slurm's --clusters=all does not say where to look for the job. Name the clusters.")
    if spelling := _memory_key(found):
        memory = (size := _size(found[spelling])) and size * _multiple(spelling, found, request)
    walltime = seconds(found["time"]) if "time" in found else request.walltime
    return header, replace(request, memory=memory, walltime=walltime)


def arguments(header: tuple[str, ...] | None, request: Request) -> Iterator[str]:
    given, found = _given(request), settings(header, request)
    words: dict[str, Any] = {}
    for name in ("nodes", "tasks_per_node", "cpus", "queue", "account"):
        if not _asks(given, _SAME[name]):
            words[_SAME[name][0]] = getattr(request, name)
    words |= given
    if request.gpus and not _asks(given, _SAME["gpus"]):
        words["gres"] = [f"gpu:{request.gpus}", *([_text(given["gres"])] if "gres" in given else [])]
    elif request.gpus == 0 and _asks(found, ["gres"]) and "gres" not in given:
        words["gres"] = "none"
    # What the script or the options already say is left as they spell it, unless a retry has raised it.
    key = _memory_key(found) or "mem"
    size = request.memory and request.memory // _multiple(key, found, request)
    if size and (key not in found or _size(found[key]) not in (None, size)):
        words[key] = f"{mebibytes(size)}M"
    if request.walltime and ("time" not in found or seconds(found["time"]) not in (None, request.walltime)):
        words["time"] = minutes(request.walltime)
    for key, value in words.items():
        if value is not None:
            yield f"--{key}" if value is True else f"--{key}={_text(value)}"


def seconds(text: str) -> int | None:
    """Slurm's own spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        return None
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(map(int.__mul__, fields, units)) or None


@functools.lru_cache(maxsize=256)
def _read(header: tuple[str, ...] | None) -> tuple[Directive, ...]:
    """Of a heterogeneous job, the first part's: the command line reaches no other."""
    return tuple(itertools.takewhile(lambda each: each.value not in ("hetjob", "packjob"), SYNTAX.read(header or ())))


def _given(request: Request) -> dict[str, Any]:
    return {SYNTAX.name(key): value for key, value in request.options.items() if value is not False}


def _asks(given: Mapping[str, Any], keys: Sequence[str]) -> bool:
    return any(key in given and (key != "gres" or any(map(_is_gpu, _text(given[key]).split(",")))) for key in keys)


def _is_gpu(gres: str) -> bool:
    return bool(re.match(r"(gres[:/])?gpu\b|none", gres))


def _memory_key(found: Mapping[str, str]) -> str | None:
    return next((key for key in _SAME["memory"] if key in found), None)


def _size(text: str) -> int | None:
    """None also for 0, which asks for all of a node."""
    with contextlib.suppress(ValueError):
        return parse_memory(text + "M" * text.isdigit())
    return None


def _multiple(key: str, found: Mapping[str, str], request: Request) -> int:
    """How many times a node gets the memory that ``key`` asks for."""

    def count(key: str, otherwise: int | None = None) -> int:
        number = re.search(r"(?:^|:)([1-9]\d*)(?:$|[,-])", found.get(key, ""))
        return int(number[1]) if number else otherwise or 1

    tasks = count(
        "ntasks-per-node", request.tasks_per_node or math.ceil(count("ntasks") / count("nodes", request.nodes))
    )
    if key == "mem-per-cpu":
        return tasks * count("cpus-per-task", request.cpus)
    return request.gpus or max(map(count, _SAME["gpus"])) if key == "mem-per-gpu" else 1


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
