"""The submit commands that come from a job's resources."""

import re
from collections.abc import Iterator

from airflow_hpc_provider._core.model.manifest import Request
from airflow_hpc_provider._core.model.units import mebibytes
from airflow_hpc_provider.exceptions import InvalidStage

# By regular expression over a command's name in small letters, without underscores: those that are ours to set.
_OURS = {
    r"executable|cmd|arg(ument)?s|transferexecutable|shell": "use command or script",
    r"input|stdin|transferinput(files)?": "use inputs",
    r"transferoutput.*|output(destination|directory)": "use outputs",
    r"(std)?(out|err)|output|error|stream(output|error)": "the logs are in the stage folder",
    r"initialdir|iwd|remoteinitialdir": "use working_dir",
    r"shouldtransferfiles|whentotransferoutput|preserverelativepaths": "set shared_folder in the connection",
    r"queue": "give the stage one job for each",
    r"hold|maxmaterialize|maxidle|materializemaxidle": "use policy.max_concurrent",
    r"noopjob|isnoopjob|skipifdataflow": "leave the job out, or use reuse_completed",
    r"leave(job)?inqueue": "a cancelled job would never leave the queue",
    r"requestcpus": "use resources.cpus",
    r"requestmemory": "use resources.memory",
    r"allowedjobduration": "use resources.walltime",
    r"airflowhpc|hpc(element|files)": "it is how the job is known",
}


def admit(request: Request) -> None:
    request.refuse("HTCondor", "nodes", "tasks_per_node", "queue")
    if request.account and not re.fullmatch(r"[\w.@-]+", request.account):
        raise InvalidStage(f"{request.account!r} is not the name of an accounting group. Correct resources.account.")
    for key, value in request.options.items():
        name = re.sub(r"^\+|^my\.|_", "", key.lower())
        if not re.fullmatch(r"\+?[A-Za-z][\w.]*", key, re.ASCII):
            raise InvalidStage(f'resources.options takes submit commands, such as "requirements", not {key!r}.')
        if isinstance(value, dict) or re.search(r"[\x00-\x1f]|\\\s*$", _text(value)):
            raise InvalidStage(f"resources.options[{key!r}] must be one line of text, with no backslash at its end.")
        if remedy := next((remedy for names, remedy in _OURS.items() if re.fullmatch(names, name)), None):
            raise InvalidStage(f"resources.options cannot set HTCondor's {key}: {remedy}.")


def commands(request: Request) -> Iterator[str]:
    """The last of a repeated command counts, so the options come after the resources."""
    own = {
        "request_cpus": request.cpus,
        "request_gpus": request.gpus,
        "request_memory": request.memory and f"{mebibytes(request.memory)}M",
        # Not allowed_execute_duration, which 23.9 does not enforce where no file is transferred.
        "allowed_job_duration": request.walltime,
        "accounting_group": request.account,
    }
    for key, value in (*((key, value) for key, value in own.items() if value), *request.options.items()):
        yield f"{key} = {_text(value)}"


def requirements(request: Request) -> str:
    """The user's own expression."""
    given = {key.lower(): _text(value).strip() for key, value in request.options.items()}
    return given.get("requirements") or "true"


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
