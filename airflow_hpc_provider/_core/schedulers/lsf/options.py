"""bsub's options. All go on its command line, since it reads no directives in a command that it is given."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import mebibytes, minutes, parse_memory
from airflow_hpc_provider._core.schedulers.batch import short_options
from airflow_hpc_provider._core.schedulers.batch.directives import Syntax
from airflow_hpc_provider._core.schedulers.batch.short_options import Options
from airflow_hpc_provider._core.schedulers.lsf import family
from airflow_hpc_provider.exceptions import InvalidStage

_FLAGS = ("-B", "-H", "-N", "-Ne", "-r", "-rn", "-ti", "-ul", "-x")
_VALUED = "-app -b -c -cwd -E -e -eo -G -g -gpu -J -Jd -L -M -m -n -nnodes -o -oo -P -q -R -sla -u -W -w".split()  # noqa: SIM905
_REPEATED = ("-R", "-f")
_SPAN = r"span\[[^\]]*\]"
_RESERVED = r"(?<=[\[:,\s])mem=[^\]:,]*[:,]?"
SYNTAX = Syntax(
    lead="bsub's ",
    prefix=r"#\s*BSUB(?=\s|$)",
    option=r"""(-[A-Za-z_]+)((?:[\d"'].*)?)""",
    anywhere=True,
    unwatchable={
        **dict.fromkeys(
            ["-I", "-Ip", "-Is", "-IS", "-ISp", "-ISs", "-IX", "-K"],
            "the task already waits for the job, and has no terminal",
        ),
        **dict.fromkeys(["-h", "-V", "-pack"], "the job would not run"),
        "-Zs": "it hides the path by which the job is known",
    },
    ours={
        **dict.fromkeys(["-o", "-oo", "-e", "-eo"], "the logs are in the stage folder; a script may keep its own"),
        "-cwd": "use working_dir",
        "-i": "use inputs, and redirect in the command",
        "-H": "use policy.max_concurrent",
    },
)


def merged(request: Request, first: Request, header: Sequence[str]) -> Options:
    """In rising order: the script's directives, the resources, options, and what a retry has raised."""
    script = short_options.of_header(header, SYNTAX)
    given = short_options.of_request(request, SYNTAX, '"R" or "app"')
    short_options.check(script | given, SYNTAX, _FLAGS, _VALUED)
    # As in bsub, the first of a repeated directive wins.
    options = {option: values if option in _REPEATED else values[:1] for option, values in script.items()}
    nodes, tile = request.nodes or 1, (request.tasks_per_node or 1) * (request.cpus or 1)
    if request.nodes or request.tasks_per_node or request.cpus:
        _require(options, _SPAN, "span[hosts=1]" if nodes == 1 else f"span[ptile={tile}]")
        options["-n"] = [str(nodes * tile)]
    if request.gpus is not None:
        rest = [word for value in options.pop("-gpu", []) for word in value.split(":") if word[:4] not in ("num=", "-")]
        options |= {"-gpu": [":".join([f"num={request.gpus}", *rest])]} if request.gpus else {}
    options |= {option: [value] for option, value in (("-q", request.queue), ("-P", request.account)) if value}
    _limit(options, request)
    for pattern in (_SPAN, _RESERVED):
        if re.search(pattern, " ".join(given.get("-R", []))):
            _require(options, pattern)
    options |= given | ({"-R": options.get("-R", []) + given["-R"]} if "-R" in given else {})
    if request != first:
        _limit(options, request)
    return options


def admit(request: Request, header: tuple[str, ...] | None) -> Request:
    """Spells out memory and time, wherever they were given, so that a retry can raise them."""
    options = merged(request, request, header or ())
    SYNTAX.refuse(options, in_script=header is not None)
    if str(request.options.get("M", request.options.get("-M"))).isdecimal():
        raise InvalidStage(
            'What a bare number means to bsub\'s -M depends on the site. Write it like "16GB", or use resources.memory.'
        )
    family.check_name(options, in_script=header is not None)
    return replace(request, memory=_memory(options, request), walltime=_walltime(options))


def avoiding(nodes: Sequence[str], own: str) -> str:
    """A value for -m that prefers the other hosts. ``own`` is the user's, which stays if it has an order already."""
    if re.search(r"[+!~]", own):
        return own
    hosts = own.split() or [*nodes, "others"]
    return " ".join(host if host in nodes else f"{host}+1" for host in hosts)


def _limit(options: Options, request: Request) -> None:
    """What already says the same is left as it is spelt."""
    if request.walltime and request.walltime != _walltime(options):
        options["-W"] = [str(minutes(request.walltime))]
    if request.memory and request.memory != _memory(options, request):
        # Sites differ in the unit of a bare number, in what a reservation is for, and in whether -M is for each host.
        size = mebibytes(request.memory)
        _require(options, _RESERVED, f"rusage[mem={size}MB/host]")
        options["-M"] = [f"{size * (request.nodes or 1)}MB"]


def _require(options: Options, pattern: str, *instead: str) -> None:
    """Takes a part out of every -R, since bsub refuses a second span and would choose between two reservations."""
    cut = (re.sub(r"[:,](?=\])", "", re.sub(pattern, "", each)) for each in options.pop("-R", []))
    if kept := [*filter(None, (each.replace("rusage[]", "").strip() for each in cut)), *instead]:
        options["-R"] = kept


def _walltime(options: Options) -> int | None:
    """Two fields are hours and minutes."""
    clock = re.fullmatch(r"(?:(\d+):)?(\d+)", options.get("-W", [""])[0])
    return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) or None if clock else None


def _memory(options: Options, request: Request) -> int | None:
    """For one node. None also for a bare number."""
    with contextlib.suppress(ValueError):
        return parse_memory(options.get("-M", [""])[0].rstrip("! ")) // (request.nodes or 1)
    return None
