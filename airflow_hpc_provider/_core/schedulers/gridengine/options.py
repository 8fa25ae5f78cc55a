"""qsub's options: those that we give, and those that a script's directives hold."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import mebibytes
from airflow_hpc_provider._core.schedulers.batch.directives import Syntax, without
from airflow_hpc_provider._core.schedulers.gridengine.replies import amount, resources, seconds
from airflow_hpc_provider._core.schedulers.gridengine.settings import GridEngineSettings
from airflow_hpc_provider.exceptions import InvalidStage

Header = tuple[str, ...] | None

SYNTAX = Syntax(
    lead="Grid Engine's -",
    prefix=r"#\$",
    option=r"-([A-Za-z]\w*|@)()",
    anywhere=True,
    unwatchable={
        **dict.fromkeys(["verify", "help"], "no job would run"),
        **dict.fromkeys(["b", "C", "clear"], "it changes how the job's launcher is read"),
        "sync": "the task already waits for the job",
        "terse": "we read qsub's usual reply",
    },
    ours={
        **dict.fromkeys(["t", "tc"], "give the stage one job for each element, or put the array in a script"),
        **dict.fromkeys(["cwd", "wd"], "use working_dir"),
        **dict.fromkeys(["o", "e", "j"], "the logs are in the stage folder; put it in a script to keep your own"),
        "h": "use policy.max_concurrent",
        "S": "begin the command with a #! line",
    },
)
#: These take a second word, which is given after a space.
_TWO_WORDS = ("pe", "binding")


def settings(header: Sequence[str] | None, request: Request) -> dict[str, str]:
    """A script's directives under its job's options. The last of each counts, but those of ``-l`` add up.

    A ``-l`` or ``-q`` that follows ``-soft`` is under ``soft l`` or ``soft q``.
    """
    found: dict[str, str] = {}
    soft = False
    given = (("hard", ""), *_given(request).items())
    for key, value in (*((each.key, each.value) for each in SYNTAX.read(header or ())), *given):
        soft = key == "soft" or (soft and key != "hard")
        name = f"soft {key}" if soft and key in ("l", "q") else key
        found[name] = f"{found[name]},{value}" if key == "l" and name in found else value
    return found


def admit(header: Header, request: Request, site: GridEngineSettings) -> tuple[Header, Request]:
    """Drop the directives that the request overrides, and spell out memory and time, so that a retry can raise them."""
    given = _given(request)
    for key, value in given.items():
        if not re.fullmatch(r"[A-Za-z]\w*", key) or re.search(r"[\x00-\x1f]", value):
            raise InvalidStage(f'resources.options takes qsub\'s options, as in {{"P": "lab"}}, in one line: {key!r}.')
    found = settings(header, request)
    harmless = {key for key in ("b", "sync") if found.get(key) in ("n", "no")}
    SYNTAX.refuse(found.keys() - harmless, in_script=header is not None)
    if (request.nodes or 1) > 1:
        raise InvalidStage(
            "Grid Engine counts slots, not nodes. Instead of resources.nodes, name a parallel environment that "
            'spans hosts, as in options={"pe": "mpi 64"}.'
        )
    ours = {*given, *_of_request(request, site)} - {"l"}
    header = header and without(header, [each for each in SYNTAX.read(header) if each.key in ours])
    asked, own = resources(given.get("l", "")), resources(settings(header, request).get("l", ""))
    memory, walltime = request.memory, request.walltime
    if site.memory_resource in (asked if memory else own):
        memory = (size := amount(own[site.memory_resource])) and size * _shares(header, request, site)
    if "h_rt" in (asked if walltime else own):
        walltime = seconds(own["h_rt"])
    return header, replace(request, memory=memory or None, walltime=walltime)


def arguments(header: Sequence[str], request: Request, site: GridEngineSettings) -> Iterator[str]:
    given, own = _given(request), resources(settings(header, request).get("l", ""))
    limits = [given.pop("l")] if "l" in given else []
    # What the script or the options already say is left as they spell it, unless a retry has raised it.
    size = request.memory and -(-request.memory // _shares(header, request, site))
    if size and amount(own.get(site.memory_resource, "")) != size:
        limits.append(f"{site.memory_resource}={mebibytes(size)}M")
    if request.walltime and seconds(own.get("h_rt", "")) != request.walltime:
        limits.append(f"h_rt={request.walltime}")
    if request.gpus or (request.gpus == 0 and site.gpu_resource in own):
        limits.append(f"{site.gpu_resource}={request.gpus}")
    yield "-hard"
    for limit in limits:
        yield from ("-l", limit)
    for key, value in (_of_request(request, site) | given).items():
        yield f"-{key}"
        yield from value.split() if key in _TWO_WORDS else filter(None, [value])


def avoiding(nodes: Sequence[str], own: Mapping[str, str]) -> list[str]:
    """A soft request. A hard one would replace a host list in a file of default requests, which we cannot see."""
    # A host's own name for itself may lack the domain that Grid Engine knows it by, or the other way round.
    names = dict.fromkeys(each for node in nodes for each in (node.partition(".")[0], node, f"{node}.*"))
    wishes = resources(own.get("soft l", ""))
    preferred = wishes.get("h") or wishes.get("hostname")
    return ["-soft", "-l", f"h={f'({preferred})&' if preferred else ''}!({'|'.join(names)})", "-hard"]


def _of_request(request: Request, site: GridEngineSettings) -> dict[str, str]:
    slots = (request.cpus or 1) * (request.tasks_per_node or 1)
    named = {"q": request.queue, "P": request.account, "pe": f"{site.parallel_environment} {slots}" * (slots > 1)}
    return {key: value for key, value in named.items() if value}


def _shares(header: Sequence[str] | None, request: Request, site: GridEngineSettings) -> int:
    """How many times a job gets the memory that it names."""
    chosen = settings(header, request) | _of_request(request, site) | _given(request)
    slots = re.search(r" ([1-9]\d*)", chosen.get("pe", ""))
    return int(slots[1]) if slots and site.memory_per_slot else 1


def _given(request: Request) -> dict[str, str]:
    return {key.removeprefix("-"): _text(value) for key, value in request.options.items() if value is not False}


def _text(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list) else "" if value is True else str(value)
