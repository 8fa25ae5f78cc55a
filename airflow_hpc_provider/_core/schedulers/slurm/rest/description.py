"""Writes a job's options as slurmrestd takes them, with the variables that sbatch would give the job."""

import math
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from airflow_hpc_provider._core.model.units import minutes
from airflow_hpc_provider._core.schedulers.slurm.options import seconds
from airflow_hpc_provider._core.schedulers.slurm.rest.api import OLD
from airflow_hpc_provider._core.schedulers.slurm.rest.options import MAIL, NOT_UTF8, Options, node_range
from airflow_hpc_provider.exceptions import InvalidStage

_UNSET, _HAS_OOM_KILL_STEP = 0xFFFE, 42


def _megabytes(text: str) -> int:
    number, unit = re.findall(r"(\d+)([KMGT]?)", text.upper())[0]
    return math.ceil(int(number) * {"K": 1 / 1024, "G": 1024, "T": 1024**2}.get(unit, 1))


def _minutes(text: str) -> dict[str, object]:
    limit = seconds(text)
    return {"set": True, "number": minutes(limit)} if limit else {"infinite": True}


def _mail(text: str) -> list[str]:
    return list(dict.fromkeys(flag for name in text.upper().split(",") for flag in MAIL[name]))


def _yes(_: str) -> bool:
    return True


# The fields that every version has. The old one reads each value as sbatch does.
_FIELDS: dict[str, tuple[str, Callable[[str], object]]] = {
    **{key: (key, str) for key in ("account", "array", "comment", "deadline", "dependency", "licenses", "partition")},
    **{key: (key, str) for key in ("nodes", "qos", "reservation", "wckey")},
    "begin": ("begin_time", str),
    "chdir": ("current_working_directory", str),
    "constraint": ("constraints", str),
    "cpus-per-task": ("cpus_per_task", int),
    "error": ("standard_error", str),
    "hold": ("hold", _yes),
    "input": ("standard_input", str),
    "job-name": ("name", str),
    "mail-type": ("mail_type", _mail),
    "mail-user": ("mail_user", str),
    "mcs-label": ("mcs_label", str),
    "mem": ("memory_per_node", _megabytes),
    "mem-per-cpu": ("memory_per_cpu", _megabytes),
    "mincpus": ("minimum_cpus_per_node", int),
    "nice": ("nice", int),
    "ntasks": ("tasks", int),
    "ntasks-per-core": ("tasks_per_core", int),
    "ntasks-per-node": ("tasks_per_node", int),
    "ntasks-per-socket": ("tasks_per_socket", int),
    "open-mode": ("open_mode", lambda mode: [mode.upper()]),
    "output": ("standard_output", str),
    "requeue": ("requeue", _yes),
    "threads-per-core": ("threads_per_core", int),
    "time": ("time_limit", _minutes),
    "time-min": ("time_minimum", _minutes),
    "tmp": ("temporary_disk_per_node", _megabytes),
}
_OLD_FIELDS = {
    **{key: key.replace("-", "_") for key in ("cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task", "gres")},
    **{key: key.replace("-", "_") for key in ("nodelist", "no-requeue", "signal")},
    "exclude": "exclude_nodes",
    "mem-per-gpu": "memory_per_gpu",
}
# What srun and the job's own script read.
_VARIABLES = {
    **{key: f"SLURM_{key.upper().replace('-', '_')}" for key in ("cpus-per-gpu", "cpus-per-task", "hint", "ntasks")},
    **{key: f"SLURM_{key.upper().replace('-', '_')}" for key in ("gpus", "gpus-per-node", "gpus-per-task")},
    **{f"ntasks-per-{each}": f"SLURM_NTASKS_PER_{each.upper()}" for each in ("core", "node", "socket")},
    "dependency": "SLURM_JOB_DEPENDENCY",
    "job-name": "SLURM_JOB_NAME",
    "threads-per-core": "SLURM_THREADS_PER_CORE",
}


def describe(
    options: Options, version: int, start: str, login: Mapping[str, str], launcher: str, label: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The job, and those of its variables that JSON cannot hold, as they are not UTF-8.

    ``start`` is where sbatch would have run, with the variables of ``login``.
    """
    folder = posixpath.join(start, options.get("chdir", "")).rstrip("/") or "/"
    files: Options = {key: options[key] for key in ("input", "output", "error") if key in options}
    files = {
        key: "/dev/null" if path.lower() == "none" else posixpath.join(folder, path) for key, path in files.items()
    }
    options = {**options, **files, "chdir": folder}
    least, most = node_range(options)
    if version == OLD and "ntasks-per-node" in options and least == most:
        # Later releases leave this sum to the controller.
        options.setdefault("ntasks", str(least * int(options["ntasks-per-node"])))
    variables = _environment(options, version, login) | {"SLURM_SUBMIT_DIR": start}
    odd = {key: variables.pop(key) for key, value in list(variables.items()) if NOT_UTF8.search(key + value)}
    if version == OLD:
        return _old(options, label) | {"environment": variables}, odd
    job = _new(options) | {"argv": [launcher], "environment": [f"{key}={value}" for key, value in variables.items()]}
    # Left out, it would be taken as 0 and override the site's own choice.
    return job | ({"oom_kill_step": _UNSET} if version >= _HAS_OOM_KILL_STEP else {}), odd


def refuse_beyond(version: int, options: Options) -> None:
    """What only newer versions can do. Where our label is the name, ``options`` have none."""
    if version == OLD and options.get("signal", "").startswith("B:"):
        raise InvalidStage(
            "Slurm's --signal=B: cannot be sent through the slurmrestd of Slurm before 23.11. Remove it."
        )
    # It cannot be given a command (argv crashes the daemon), so our label needs another place.
    if version == OLD and options.keys() >= {"comment", "job-name"}:
        raise InvalidStage(
            "Slurm's --comment cannot be sent through the slurmrestd of Slurm before 23.11, for a script or a job with "
            "a name of its own: the comment is how we know the job there. Remove it."
        )


def _old(options: Options, label: str) -> dict[str, Any]:
    names = {key: name for key, (name, _) in _FIELDS.items()} | _OLD_FIELDS
    job: dict[str, Any] = {names[key]: value or True for key, value in options.items() if key in names}
    if "exclusive" in options or "oversubscribe" in options:
        job["exclusive"] = options.get("exclusive", "oversubscribe") or "exclusive"
    if "no-kill" in options:
        job["no_kill"] = "set"
    if "kill-on-invalid-dep" in options:
        job["kill_on_invalid_dependency"] = options["kill-on-invalid-dep"] == "yes"
    if label not in options.get("job-name", ""):
        job["comment"] = label
    return job | _least_cpus_on_a_node(options)


def _new(options: Options) -> dict[str, Any]:
    job: dict[str, Any] = {name: convert(options[key]) for key, (name, convert) in _FIELDS.items() if key in options}
    least, most = node_range(options)
    per_node, cpus = int(options.get("ntasks-per-node", 0)), int(options.get("cpus-per-task", 1))
    tasks = int(options.get("ntasks", 0)) or (least * (per_node or 1) if least == most else 1)
    if "nodes" not in options and "ntasks" in options and per_node:
        job["minimum_nodes"] = math.ceil(tasks / per_node)
    flags = {
        "EXACT_TASK_COUNT_REQUESTED": "ntasks" in options,
        "EXACT_CPU_COUNT_REQUESTED": "cpus-per-task" in options,
        "KILL_INVALID_DEPENDENCY": options.get("kill-on-invalid-dep") == "yes",
        "NO_KILL_INVALID_DEPENDENCY": options.get("kill-on-invalid-dep") == "no",
    }
    job |= {"minimum_cpus": tasks * cpus, "flags": [flag for flag, is_set in flags.items() if is_set]}
    if "exclusive" in options or "oversubscribe" in options:
        job["shared"] = [options.get("exclusive", "oversubscribe") or "none"]
    for key, name in (("no-requeue", "requeue"), ("no-kill", "kill_on_node_fail")):
        if key in options:
            job[name] = False
    for key, name in (("exclude", "excluded_nodes"), ("nodelist", "required_nodes")):
        if key in options:
            job[name] = [options[key]]
    if "signal" in options:
        shell, _, rest = options["signal"].rpartition(":")
        signal, _, ahead = rest.partition("@")
        job |= {"kill_warning_signal": signal, "kill_warning_delay": int(ahead or 60)}
        job["kill_warning_flags"] = ["BATCH_JOB"] if shell else []
    return job | _least_cpus_on_a_node(options) | _resources(options)


def _least_cpus_on_a_node(options: Options) -> dict[str, int]:
    counts = [int(options[key]) for key in ("mincpus", "cpus-per-task") if key in options]
    return {"minimum_cpus_per_node": max(counts)} if counts else {}


def _resources(options: Options) -> dict[str, str]:
    def some(key: str, form: str, convert: Callable[[str], object] = str) -> list[str]:
        return [form.format(convert(options[key]))] if key in options else []

    gres = [f"gres/{re.sub('^gres[:/]', '', each)}" for each in options.get("gres", "").split(",") if each]
    fields = {
        "cpus_per_tres": some("cpus-per-gpu", "gres/gpu:{}"),
        "memory_per_tres": some("mem-per-gpu", "gres/gpu:{}", _megabytes),
        "tres_per_job": some("gpus", "gres/gpu:{}"),
        "tres_per_node": some("gpus-per-node", "gres/gpu:{}") + gres,
        "tres_per_task": some("cpus-per-task", "cpu={}")
        + some("gpus-per-task", "gres/gpu{}", lambda gpus: re.sub(r":(\d+)$", r"=\1", f":{gpus}")),
        "tres_bind": some("gpus-per-task", "gres/gpu:per_task:{}", lambda gpus: gpus.rpartition(":")[2]),
    }
    return {name: ",".join(parts) for name, parts in fields.items() if parts}


def _environment(options: Options, version: int, login: Mapping[str, str]) -> dict[str, str]:
    export, variables = options.get("export", "ALL"), dict(login)
    if export.upper() != "ALL":
        items = [] if export.upper() in ("NONE", "NIL") else export.split(",")
        if not any(item.upper() == "ALL" for item in items):
            variables = {key: value for key, value in login.items() if key in items or key.startswith("SLURM_")}
        variables |= dict(item.split("=", 1) for item in items if "=" in item)
        variables.setdefault("SLURM_EXPORT_ENV", export)
        if export.upper() != "NIL" or version == OLD:
            variables["SLURM_GET_USER_ENV"] = "1"
    variables |= {name: options[key] for key, name in _VARIABLES.items() if key in options}
    if version != OLD:
        variables.pop("SLURM_GPUS_PER_TASK", None)
        resources = _resources(options)
        variables |= {
            f"SLURM_{key.upper()}": resources[key] for key in resources.keys() & {"tres_bind", "tres_per_task"}
        }
    if "ntasks" in options:
        variables["SLURM_NPROCS"] = options["ntasks"]
    if "mem-per-gpu" in options:
        variables["SLURM_MEM_PER_GPU"] = str(_megabytes(options["mem-per-gpu"]))
    if "open-mode" in options:
        variables["SLURM_OPEN_MODE"] = options["open-mode"][0]
    return variables
