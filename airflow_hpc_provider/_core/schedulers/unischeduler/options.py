"""jsub's options. All go on its command line: a script is limited to 4,096 bytes, and cannot hold -W or -M."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import mebibytes, minutes
from airflow_hpc_provider._core.schedulers.batch import short_options
from airflow_hpc_provider._core.schedulers.batch.directives import Syntax
from airflow_hpc_provider._core.schedulers.batch.short_options import Options
from airflow_hpc_provider._core.schedulers.lsf import family
from airflow_hpc_provider.exceptions import InvalidStage

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_FLAGS = ("-djm", "-H", "-pjm", "-r", "-rn", "-ux", "-x")
_VALUED = shlex.split(
    "-app -aps -b -cwd -E -e -Ep -f -gpgpu -hosts -i -J -Jd -L -M -m -mf -n -nnode -o -P -port -q -R -t -W -w -We"
)
_TEXTS = ("custom_gpu_line", "header")
# What is left of a script's 4,096 bytes is for the path of the stage folder.
_LONGEST_HEADER = 3000
SYNTAX = Syntax(
    lead="jsub's ",
    prefix=r"#[JB]SUB(?=\s|$)",
    option=r"(-[A-Za-z]+)()",
    anywhere=True,
    unwatchable={
        **dict.fromkeys(["-I", "-Is", "-IX", "-K"], "the task already waits for the job, and has no terminal"),
        **dict.fromkeys(["-h", "-V"], "no job would run"),
    },
    ours={"-cwd": "use working_dir", "-i": "use inputs, and redirect in the command"},
)


def merged(request: Request, first: Request, script: Sequence[str], *, gpus_per_host: bool = True) -> Options:
    """In rising order: the script's directives, the resources, the header, the GPU line, options, and a retry."""
    options: Options = {}
    own = _of_resources(request, gpus_per_host)
    raised = {
        key: own[key]
        for key, name in (("-M", "memory"), ("-W", "walltime"))
        if getattr(request, name) != getattr(first, name)
    }
    for layer in (_directives(script), own, *_of_options(request), raised):
        if options.get("-R") and layer.get("-R"):
            layer["-R"] = [_requirements(options["-R"][0], layer["-R"][0])]
        options |= layer
    # The manual gives hours and minutes only for jmod, but sites' own guides write them here too.
    if clock := re.fullmatch(r"([0-9]+):([0-9]+)", " ".join(options.get("-W", []))):
        options["-W"] = [str(60 * int(clock[1]) + int(clock[2]))]
    return options


def admit(request: Request, script: tuple[str, ...] | None) -> Request:
    """Spells out the time limit, wherever it was given, so that a retry can double it."""
    options = merged(request, request, script or ())
    SYNTAX.refuse(options, in_script=script is not None)
    short_options.check(options, SYNTAX, _FLAGS, _VALUED)
    for option, values in options.items():
        if option in ("-W", "-M") and not values[0].isdecimal():
            unit = "minutes, or hours:minutes" if option == "-W" else "MB"
            raise InvalidStage(
                f"jsub's {option} takes a whole number of {unit}, not {values[0]!r}. "
                'Write that, or use resources such as walltime="1h30m" and memory="16GB".'
            )
    family.check_name(options, in_script=script is not None)
    if len("\n".join(shell_lines(request)).encode()) > _LONGEST_HEADER:
        raise InvalidStage(
            f"The header's shell lines are longer than {_LONGEST_HEADER} bytes, and jsub takes only short scripts. "
            "Move them to setup."
        )
    return replace(request, walltime=60 * int(options.get("-W", ["0"])[0]) or None)


def with_template(request: Request, template: str) -> Request:
    """The file is the header of a job that has none. It blocks."""
    if "header" in request.options:
        return request
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise InvalidStage(
            f"The connection's header_template cannot be read: {error}. It must be a text file on every worker."
        ) from None
    return replace(request, options={**request.options, "header": text})


def shell_lines(request: Request) -> list[str]:
    """The lines of the header that are not directives."""
    return [line for line in _text(request, "header").split("\n") if line.strip() and not re.match(SYNTAX.prefix, line)]


def _of_resources(request: Request, gpus_per_host: bool) -> Options:
    nodes, tile = request.nodes or 1, (request.tasks_per_node or 1) * (request.cpus or 1)
    sized = bool(request.nodes or request.tasks_per_node or request.cpus)
    memory = mebibytes(request.memory or 0)
    needs = [f"span[ptile={tile}]"] * sized + [f"rusage[mem={memory}/host]"] * bool(memory)
    values = {
        "-n": sized and nodes * tile,
        "-R": " ".join(needs),
        # Whether the limit counts for each host is not documented, and the sum cannot be too tight.
        "-M": memory * nodes,
        "-W": minutes(request.walltime or 0),
        "-gpgpu": (request.gpus or 0) * (1 if gpus_per_host else nodes),
        "-q": request.queue,
        "-P": request.account,
    }
    return {option: [str(value)] for option, value in values.items() if value}


def _of_options(request: Request) -> list[Options]:
    gpu_lines = _text(request, "custom_gpu_line").splitlines()
    if not all(re.match(SYNTAX.prefix, line) for line in gpu_lines):
        raise InvalidStage("custom_gpu_line must be a directive, such as \"#JSUB -gpgpu '1 type=NVIDIAA30'\".")
    example = f'"m" or "app", and {" and ".join(_TEXTS)}'
    given = {key: value for key, value in request.options.items() if key not in _TEXTS}
    plain = short_options.of_request(replace(request, options=given), SYNTAX, example)
    for option, values in plain.items():
        if len(option) > len("-gpgpu"):
            raise InvalidStage(f"resources.options takes jsub's options, such as {example}, not {option[1:]!r}.")
        plain[option] = values if option == "-f" or not values else [" ".join(values)]
    return [*(_directives(SYNTAX.header(_text(request, key).encode())) for key in reversed(_TEXTS)), plain]


def _directives(header: Sequence[str]) -> Options:
    """As in jsub, the first of a repeated option wins, and only -f can have several values."""
    found = short_options.of_header(header, SYNTAX)
    return {option: values if option == "-f" else values[:1] for option, values in found.items()}


def _text(request: Request, key: str) -> str:
    """An option that is a template, filled in."""
    text = request.options.get(key) or ""
    if not isinstance(text, str):
        raise InvalidStage(f"resources.options[{key!r}] must be text.")
    nodes, tasks, cpus = request.nodes or 1, request.tasks_per_node or 1, request.cpus or 1
    known = {
        "nodes": nodes,
        "tasks_per_node": tasks,
        "cpus": cpus,
        "ptile": tasks * cpus,
        "slots": nodes * tasks * cpus,
        "gpus": request.gpus or 0,
        "memory_mb": request.memory and mebibytes(request.memory),
        "minutes": request.walltime and minutes(request.walltime),
        "queue": request.queue,
        "account": request.account,
        # As DPDispatcher's templates name them.
        "number_node": nodes,
        "cpu_per_node": tasks * cpus,
        "gpu_per_node": request.gpus or 0,
        "queue_name": request.queue,
    }

    def fill(match: re.Match[str]) -> str:
        if match[1] not in known:
            raise InvalidStage(f"The {key} has the unknown placeholder {match[0]}. Choose from: {', '.join(known)}.")
        if known[match[1]] is None:
            raise InvalidStage(f"The {key} uses {match[0]}, which the job's resources leave unset. Set it there.")
        return shlex.quote(str(known[match[1]]))

    return _PLACEHOLDER.sub(fill, text.replace("\r\n", "\n").strip())


def _requirements(lower: str, upper: str) -> str:
    """jsub keeps only one -R, so two are joined. The upper one wins a section, or in rusage a resource."""
    section = re.compile(r"(\w+)\[([^\]]*)\]")
    sections = dict(section.findall(lower))
    for name, text in section.findall(upper):
        if name == "rusage" and name in sections:
            taken = re.findall(r"(\w+)=", text)
            kept = (each for each in re.split(r"&&|\s", sections[name]) if each and each.split("=")[0] not in taken)
            text = "&&".join([text, *kept])
        sections[name] = text
    loose = (section.sub("", each).strip() for each in (lower, upper))
    return " ".join([*filter(None, loose), *(f"{name}[{text}]" for name, text in sections.items())])
