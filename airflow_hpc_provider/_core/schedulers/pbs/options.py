"""qsub's options. A script's directives go on the command line too, since qsub would mix theirs with ours."""

import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.model.units import mebibytes
from airflow_hpc_provider._core.schedulers.batch import short_options
from airflow_hpc_provider._core.schedulers.batch.directives import Syntax
from airflow_hpc_provider._core.schedulers.batch.short_options import Options
from airflow_hpc_provider.exceptions import InvalidStage

_FLAGS = ("-f", "-h", "-V", "-X")
_VALUED = [f"-{letter}" for letter in "aAcCdejJklmMNopPqrRStuvwW"]
# These gather, where a later one of any other option replaces the earlier.
_LISTS = ("-l", "-W", "-v")
_ITEM = re.compile(r"""(?:[^,"']|"[^"]*"|'[^']*')+""")
_ATTRIBUTE = re.compile(r",(?=\s*\w+=)")
_ARRAY = re.compile(r"(\d{1,7}(?:-\d{1,7}(?::[1-9]\d*)?)?(?:,\d{1,7}(?:-\d{1,7})?)*)(?:%\d+)?")
SYNTAX = Syntax(
    lead="qsub's ",
    prefix=r"\s*#PBS(?=\s|$)",
    option=r"(-[A-Za-z])(.*)",
    unwatchable={
        **dict.fromkeys(["-I", "-W block"], "the task already waits for the job, and has no terminal"),
        "-z": "it hides the job's id",
    },
    ours={
        **dict.fromkeys(["-J", "-t"], "give the stage one job for each element, or put the array in a script"),
        **dict.fromkeys(["-o", "-e", "-j", "-k"], "the logs are in the stage folder; a script may keep its own"),
        **dict.fromkeys(["-d", "-w"], "use working_dir"),
        "-h": "use policy.max_concurrent",
    },
)


def merged(request: Request, first: Request, header: Sequence[str], *, torque: bool) -> Options:
    """In rising order: the script's directives, the resources, options, and what a retry has raised."""
    script, given = short_options.of_header(header, SYNTAX), short_options.of_request(request, SYNTAX, '"l" or "P"')
    named = {option: [value] for option, value in (("-q", request.queue), ("-A", request.account)) if value}
    options = {option: values[-1:] for option, values in (script | named | given).items()}
    short_options.check(script | given, SYNTAX, _FLAGS, _VALUED)
    lists = {option: pairs([*script.get(option, []), *given.get(option, [])], option) for option in _LISTS}
    raised = {"mem"} if request.memory != first.memory else set()
    raised |= {"walltime"} if request.walltime != first.walltime else set()
    kept = set(re.findall(r"(\w+)=", ",".join(given.get("-l", [])))) - raised
    _ask(lists["-l"], request, kept, torque=torque)
    for option, items in lists.items():
        options.pop(option, None)
        if items:
            options[option] = [key if value is None else f"{key}={value}" for key, value in items.items()]
    return options


def admit(request: Request, header: tuple[str, ...] | None, *, torque: bool) -> Request:
    """Spells out memory and time, wherever they were given, so that a retry can raise them."""
    options = merged(request, request, header or (), torque=torque)
    blocks = ["-W block"] if (pairs(options.get("-W", []), "-W").get("block") or "f")[0] in "tTyY1" else []
    SYNTAX.refuse([*options, *blocks], in_script=header is not None)
    if "@" in options.get("-q", [""])[0]:
        raise InvalidStage(
            "A queue on another PBS server cannot be watched from this one. Give the queue's name alone, and export "
            "PBS_SERVER (on Torque, PBS_DEFAULT) in the connection's login_setup."
        )
    parts(options)
    limits = pairs(options.get("-l", []), "-l")
    return replace(request, memory=_memory(limits, request), walltime=seconds(limits.get("walltime")))


def parts(options: Options) -> int:
    """The number of elements in a script's own array, or 0."""
    for text in options.get("-J", options.get("-t", [])):
        if not (array := _ARRAY.fullmatch(text)) or not (count := len(set(parse_ranges(array[1])))):
            raise InvalidStage(f"The array {text!r} cannot be read. Write it like 1-10.")
        return count
    return 0


def pairs(lists: Sequence[str], option: str) -> dict[str, str | None]:
    """In -W, commas also stand within a value: ``depend=afterok:1,afterany:2``."""
    items = (item for text in lists for item in (_ATTRIBUTE.split(text) if option == "-W" else _ITEM.findall(text)))
    return {key: value if equals else None for key, equals, value in (item.strip().partition("=") for item in items)}


def seconds(text: str | None) -> int | None:
    """PBS counts from the right: S, M:S and H:M:S, and on Torque D:H:M:S."""
    if not text or not re.fullmatch(r"\d+(:\d+){0,3}", text):
        return None
    return sum(int(field) * unit for field, unit in zip(text.split(":")[::-1], (1, 60, 3600, 86400), strict=False))


def size(text: str | None) -> int | None:
    match = re.fullmatch(r"(\d+)([kmgtp]?)([bw]?)", (text or "").lower())
    return int(match[1]) * 1024 ** " kmgtp".index(match[2] or " ") * (8 if match[3] == "w" else 1) if match else None


def _ask(limits: dict[str, str | None], request: Request, kept: set[str], *, torque: bool) -> None:
    """Writes the resources into ``limits``, in the style that is already there: PBS refuses a mix of styles."""
    tasks, nodes = request.tasks_per_node, request.nodes
    cores = (tasks or 1) * (request.cpus or 1) if tasks or request.cpus else None
    memory = request.memory if request.memory != _memory(limits, request) else None
    if request.walltime and request.walltime != seconds(limits.get("walltime")) and "walltime" not in kept:
        hours, rest = divmod(request.walltime, 3600)
        limits["walltime"] = f"{hours:02}:{rest // 60:02}:{rest % 60:02}"

    if not torque and ("select" in limits or not limits.keys() & {"nodes", "ncpus", "mem", "ngpus"}):
        mem = memory and f"{mebibytes(memory)}mb"
        each = {"ncpus": cores, "mpiprocs": tasks, "ompthreads": tasks and request.cpus, "ngpus": request.gpus}
        _edit(limits, "select", nodes, each | {"mem": mem}, kept)
        if nodes and nodes > 1:
            limits.setdefault("place", "scatter")
        return
    if torque or "nodes" in limits:
        _edit(limits, "nodes", nodes, {"ppn": cores, "gpus" if torque else "ngpus": request.gpus}, kept)
        if "nodes" in limits and (cores or nodes) and "procs" not in kept:
            limits.pop("procs", None)
    else:
        if nodes and not cores:
            raise InvalidStage("With -l ncpus or mem for the whole job, resources.nodes needs cpus or tasks_per_node.")
        totals = {key: count for key, count in (("ncpus", cores), ("ngpus", request.gpus)) if count is not None}
        limits |= {key: str(count * (nodes or 1)) for key, count in totals.items() if key not in kept}
    if memory and not kept & {"mem", "pmem"}:
        limits.pop("pmem", None)
        limits["mem"] = f"{mebibytes(memory) * _nodes(limits, request)}mb"


def _edit(
    limits: dict[str, str | None], key: str, count: int | None, each: dict[str, int | str | None], kept: set[str]
) -> None:
    """Changes every chunk of a value such as ``2:ncpus=4+1:ncpus=8``. A resource of 0 is taken out."""
    each = {name: value for name, value in each.items() if value is not None and name not in kept}
    if key not in limits and not count and not any(each.values()):
        return
    chunks = [chunk.split(":") for chunk in (limits.get(key) or "1").split("+")]
    if count and key not in kept:
        if len(chunks) > 1:
            raise InvalidStage(f"resources.nodes cannot change the chunks of {key}={limits[key]}. Remove one of them.")
        chunks[0][: chunks[0][0].isdecimal()] = [str(count)]
    ours = [f"{name}={value}" for name, value in each.items() if value]
    limits[key] = "+".join(
        ":".join([*(word for word in chunk if word.partition("=")[0] not in each), *ours]) for chunk in chunks
    )


def _nodes(limits: dict[str, str | None], request: Request) -> int:
    counts = (chunk.partition(":")[0] for chunk in (limits.get("nodes") or str(request.nodes or 1)).split("+"))
    return sum(int(count) if count.isdecimal() else 1 for count in counts) or 1


def _memory(limits: dict[str, str | None], request: Request) -> int | None:
    """For one node."""
    if "select" in limits:
        return max((size(each) or 0 for each in re.findall(r"\bmem=(\w+)", limits["select"] or "")), default=0) or None
    return (size(limits.get("mem")) or 0) // _nodes(limits, request) or None
