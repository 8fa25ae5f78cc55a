"""Works out a job's options as sbatch would, since slurmrestd reads neither directives nor ``SBATCH_`` variables.

What is not in the table is refused by name.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from airflow_hpc_provider._core.model import hosts
from airflow_hpc_provider._core.schedulers.slurm.options import SYNTAX
from airflow_hpc_provider.exceptions import InvalidStage

#: By long name. A flag's value is empty.
Options = dict[str, str]

NOT_UTF8 = re.compile("[\ud800-\udfff]")
MAIL = {
    **{name: [name] for name in ("BEGIN", "END", "FAIL", "REQUEUE", "STAGE_OUT", "ARRAY_TASKS")},
    **{f"TIME_LIMIT_{share}": [f"TIME={share}%"] for share in (50, 80, 90)},
    "TIME_LIMIT": ["TIME=100%"],
    "INVALID_DEPEND": ["INVALID_DEPENDENCY"],
    "ALL": ["BEGIN", "END", "FAIL", "REQUEUE", "STAGE_OUT", "INVALID_DEPENDENCY"],
    "NONE": [],
}

_COUNT = r"[1-9]\d{0,8}"
_GPUS = rf"(?:[\w.-]+:)?{_COUNT}"
_MAIL = f"(?i:{'|'.join(MAIL)})"
_VALUES = {
    **dict.fromkeys(["account", "array", "begin", "chdir", "comment", "constraint", "deadline", "dependency"], ".+"),
    **dict.fromkeys(["error", "export", "gres", "input", "job-name", "licenses", "mail-user", "mcs-label"], ".+"),
    **dict.fromkeys(["output", "partition", "qos", "reservation", "wckey"], ".+"),
    # With a slash, it is a file on the login node.
    **dict.fromkeys(["exclude", "nodelist"], hosts.PATTERN),
    **dict.fromkeys(["cpus-per-gpu", "cpus-per-task", "mincpus", "ntasks", "ntasks-per-core"], _COUNT),
    **dict.fromkeys(["ntasks-per-node", "ntasks-per-socket", "threads-per-core"], _COUNT),
    **dict.fromkeys(["gpus", "gpus-per-node", "gpus-per-task"], _GPUS),
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu", "tmp"], r"(?i:\d+(?:[KMGT]B?)?)"),
    **dict.fromkeys(["time", "time-min"], r"(?:\d+-)?\d+(?::\d+){0,2}|(?i:unlimited|infinite)"),
    **dict.fromkeys(["hold", "ignore-pbs", "no-kill", "no-requeue", "oversubscribe", "requeue"], ""),
    "exclusive": "|user|mcs",
    "hint": "nomultithread",
    "kill-on-invalid-dep": "yes|no",
    "mail-type": f"{_MAIL}(?:,{_MAIL})*",
    "nice": r"|-?\d{1,9}",
    "nodes": f"{_COUNT}(?:-{_COUNT})?",
    "open-mode": "append|truncate",
    "signal": r"(?:B:)?\w+(?:@\d{1,5})?",
}
_SHORT = {
    **{"-b": "begin", "-C": "constraint", "-H": "hold", "-i": "input", "-k": "no-kill"},
    **{"-L": "licenses", "-q": "qos", "-s": "oversubscribe", "-w": "nodelist"},
}
_VARIABLES = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem"}
# They change no job, or the command-line path unsets them too.
_IDLE_VARIABLES = ("DEBUG", "WAIT", "ARRAY_INX")
_MEMORY = SYNTAX.same["memory"]
_RIVALS = (_MEMORY, SYNTAX.same["cpus"], ("requeue", "no-requeue"), ("exclusive", "oversubscribe"))
_REMEDY = "Remove it, or use a connection without rest_url."


def resolve(header: Sequence[str], words: Iterable[str], variables: Mapping[str, str]) -> Options:
    """As for sbatch, the command line's ``words`` outrank the ``variables``, which outrank the script."""
    options: Options = {}
    given = ((key.removeprefix("--"), value, "") for key, _, value in (word.partition("=") for word in words))
    for source in (_directives(header), _variables(variables), given):
        own: Options = {}
        for spelling, value, origin in source:
            key = _checked(spelling, value, origin)
            if key == "mail-type" and (earlier := own.get(key) or options.get(key)):
                value = f"{earlier},{value}"
            for rival in (rival for group in _RIVALS if key in group for rival in group if rival != key):
                options.pop(rival, None)
                if own.pop(rival, None) is not None and key not in ("requeue", "no-requeue"):
                    raise InvalidStage(f"Slurm's --{key} and --{rival} exclude each other. Remove one.")
            own[key] = value
        options |= own
    foreign = next((line for line in header if line.startswith(("#PBS", "#BSUB"))), None)
    if options.pop("ignore-pbs", None) is None and foreign:
        raise InvalidStage(
            f"sbatch would obey {foreign!r}, but slurmrestd cannot. Write it as #SBATCH, or add #SBATCH --ignore-pbs."
        )
    return _completed(options)


def node_range(options: Options) -> tuple[int, int]:
    least, _, most = options.get("nodes", "1").partition("-")
    return int(least), int(most or least)


def _directives(header: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    for each in SYNTAX.read(header):
        if not each.key:
            raise InvalidStage(f"The directive {each.value!r} cannot be sent through slurmrestd. {_REMEDY}")
        yield each.key, each.value, ""


def _variables(variables: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    for name, value in variables.items():
        if (rest := name.removeprefix("SBATCH_")) != name and value and rest not in _IDLE_VARIABLES:
            key = _VARIABLES.get(rest) or rest.lower().replace("_", "-")
            yield key, "" if _VALUES.get(key) == "" else value, f", which {name} sets in your login,"


def _checked(spelling: str, value: str, origin: str) -> str:
    fitting = [name for name in _VALUES if name.startswith(spelling)]
    key = _SHORT.get(spelling) or (fitting[0] if len(fitting) == 1 else spelling)
    shown = key if key.startswith("-") else f"--{key}"
    if key not in _VALUES:
        raise InvalidStage(f"Slurm's {shown}{origin} cannot be sent through slurmrestd. {_REMEDY}")
    if not re.fullmatch(_VALUES[key], value) or NOT_UTF8.search(value):
        raise InvalidStage(
            f"Slurm's {shown}{origin} cannot be sent through slurmrestd with the value {value!r}. Correct it, or use "
            "a connection without rest_url."
        )
    return key


def _completed(options: Options) -> Options:
    """What sbatch infers before it sends a job."""
    if options.pop("hint", None):
        if clash := options.keys() & {"threads-per-core", "ntasks-per-core"}:
            raise InvalidStage(f"Slurm's --hint and --{min(clash)} exclude each other. Remove one.")
        options |= {"hint": "nomultithread", "threads-per-core": "1"}
    if "nodelist" in options and "nodes" not in options:
        options["nodes"] = str(len(hosts.expanded(options["nodelist"])))
    least, most = node_range(options)
    if least > most:
        raise InvalidStage(f"Slurm's --nodes={options['nodes']} is no range. Put the smaller number first.")
    if "nodes" in options and "ntasks" in options and (tasks := int(options["ntasks"])) < most:
        options["nodes"] = f"{min(least, tasks)}-{tasks}"
    if options.get("gres", "").lower() == "none":
        del options["gres"]
    if options.get("nice") == "":
        options["nice"] = "100"
    return options
