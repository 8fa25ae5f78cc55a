"""sbatch's options: those that we give, and those that a script's directives hold."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.models.manifest import Request
from airflow_hpc_provider.models.units import mebibytes, minutes, parse_memory

# sbatch also reads other schedulers' directives, and those of burst buffers.
_DIRECTIVES = (b"#SBATCH", b"#PBS", b"#BSUB", b"#DW", b"#BB")
# sbatch lets an option override only itself. These other ways of asking would clash with it, or add to it.
_RIVALS = {
    "mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "mem-per-cpu": ("--mem", "--mem-per-gpu"),
    "mem-per-gpu": ("--mem", "--mem-per-cpu"),
    "cpus-per-task": ("--cpus-per-gpu",),
    "gpus": ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"),
    "ntasks-per-node": ("--ntasks", "-n"),
}
_SHORT = {"-J": "job-name", "-t": "time", "-M": "clusters", "-W": "wait", "-a": "array"}
_UNWATCHABLE = {
    "clusters": "give each cluster a connection of its own",
    "wait": "the task already waits for the job",
    "test-only": "no job would run",
    "wrap": "use command",
}
_OURS = {
    "array": "give the stage one job for each element, or put the array in a script",
    "job-name": "the name carries the token by which the job is found; put it in a script to keep your own",
    "chdir": "use working_dir",
    "output": "the logs are in the stage folder; put it in a script to keep your own",
    "error": "the logs are in the stage folder; put it in a script to keep your own",
    "hold": "use policy.max_concurrent",
    "parsable": "we read sbatch's usual reply",
    "quiet": "we read sbatch's usual reply",
}


def directives(script: bytes) -> tuple[str, ...]:
    """The directive lines that sbatch would read: it stops at the first command."""
    found = []
    for line in script.split(b"\n"):
        if line.startswith(_DIRECTIVES):
            # Latin-1 gives every byte back unchanged.
            found.append(line.decode("latin-1"))
        elif line.strip() and not line.lstrip().startswith(b"#"):
            break
    return tuple(found)


def settings(header: Iterable[str]) -> dict[str, str]:
    """The long options of some directives, and the short ones that matter here. The last one wins."""
    words: list[str] = []
    for line in (line for line in header if line.startswith("#SBATCH")):
        with contextlib.suppress(ValueError):
            words += shlex.split(line.removeprefix("#SBATCH").encode("latin-1").decode(errors="replace"), True)
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            # sbatch takes any unambiguous beginning of a name, and --job is a common one.
            found["job-name" if key and "job-name".startswith(key) else key] = value if equals else following
        elif word[:2] in _SHORT:
            found[_SHORT[word[:2]]] = word[2:] or following
        elif word in ("hetjob", "packjob"):
            found["hetjob"] = ""
    return found


def without_rivals(header: Iterable[str], request: Request) -> tuple[str, ...]:
    """The directives, less those that ask in another way for what ``request`` sets."""
    options = {_long(key) for key in request.options}
    ours = {"mem": request.memory, "cpus-per-task": request.cpus, "ntasks-per-node": request.tasks_per_node}
    asked = options - {"gpus"} | {key for key, value in {**ours, "gpus": request.gpus}.items() if value is not None}
    rivals = [rival for key in asked & _RIVALS.keys() for rival in _RIVALS[key]]
    if not rivals:
        return tuple(header)
    names = "|".join(rival + (r"(?:=|\s+)" if rival.startswith("--") else r"\s*") for rival in rivals)
    return tuple(re.sub(rf"\s(?:{names})\S+", "", line) if line.startswith("#SBATCH") else line for line in header)


def check(request: Request, own: dict[str, str], *, script: bool) -> None:
    given = {_long(key): value for key, value in request.options.items()}
    for key in (*own, *given):
        if key in _UNWATCHABLE:
            raise InvalidStage(f"Slurm's --{key} cannot be used: {_UNWATCHABLE[key]}. Remove it.")
    for key, value in given.items():
        if key in _OURS and not script:
            raise InvalidStage(f"resources.options cannot set --{key}: {_OURS[key]}.")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            raise InvalidStage(f'resources.options takes sbatch\'s long options, such as "qos", not {key!r}.')
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]", _text(value)):
            raise InvalidStage(f"resources.options[{key!r}] must be one line of text, a number, or True.")


def with_script_limits(request: Request, own: dict[str, str]) -> Request:
    """Spell out a script's own memory and time, so that a retry can double them."""
    if "hetjob" in own:
        return request
    memory, walltime = request.memory, request.walltime
    taken = set(map(_long, request.options))
    if memory is None and not taken & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        with contextlib.suppress(ValueError, KeyError):
            memory = parse_memory(own["mem"] + ("M" if own["mem"].isdigit() else ""))
    if walltime is None and "time" not in taken:
        walltime = seconds(own.get("time", ""))
    return replace(request, memory=memory, walltime=walltime)


def seconds(text: str) -> int | None:
    """Slurm's own spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        return None
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(map(int.__mul__, fields, units)) or None


def arguments(request: Request) -> Iterator[str]:
    options = {_long(key): value for key, value in request.options.items()}
    gres = [f"gpu:{request.gpus}"] if request.gpus else []
    if options.get("gres"):
        gres.append(_text(options.pop("gres")))
    ours = {
        "nodes": request.nodes,
        "ntasks-per-node": request.tasks_per_node,
        "cpus-per-task": request.cpus,
        "gres": ",".join(gres) or ("none" if request.gpus == 0 else None),
        "mem": request.memory and f"{mebibytes(request.memory)}M",
        "time": request.walltime and minutes(request.walltime),
        "partition": request.queue,
        "account": request.account,
    }
    for key, value in (*ours.items(), *options.items()):
        if value is True:
            yield f"--{key}"
        elif value is not None and value is not False:
            yield f"--{key}={_text(value)}"


def _long(key: str) -> str:
    return key.removeprefix("--").replace("_", "-")


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
