"""What ``airflow hpc check`` asks of Slurm."""

import re
from collections.abc import Callable, Iterator

from airflow_hpc_provider._core.schedulers.batch.probe import Probe
from airflow_hpc_provider._core.schedulers.inspection import Finding
from airflow_hpc_provider._core.schedulers.slurm.replies import OUT_OF_REACH, limits
from airflow_hpc_provider._core.transports.base import Reply

_NEEDED_FOR = {"scancel": "cancel jobs", "scontrol": "read the site's limits or move throttles"}
_SETTINGS = re.compile(r"^(MaxArraySize|MaxJobCount)\s*=\s*(\d+)|\b(max_array_tasks)=(\d+)", re.MULTILINE)
_CAP = re.compile(r"\b((?:Max|Grp)(?:Submit)?Jobs(?:PU)?|MaxWallPJ)=(\d+)")


def probes(program: Callable[[str], str], where: str) -> list[Probe]:
    scontrol = f"{program('scontrol')} {where}"
    lacking = (f"command -v {program(name)} >/dev/null || echo {name}" for name in _NEEDED_FOR)
    history = f"{program('sacct')} --allocations --parsable2 --starttime=now --format=JobID,State"
    caps = f'{scontrol} show assoc_mgr users="$(id -un)" flags=assoc,qos'
    return [
        Probe("\n".join(lacking), _commands),
        Probe(f'unset "${{!SACCT_@}}"; {history}', _accounting),
        Probe(f"id -un; {scontrol} show config || exit; {caps}; exit 0", _limits),
        Probe(f"unset \"${{!SINFO_@}}\"; {program('sinfo')} {where} --noheader --format='%P|%a|%l'", _partitions),
    ]


def _commands(reply: Reply) -> Finding:
    lacking = [name for name in reply.text.split() if name in _NEEDED_FOR]
    if not lacking:
        return Finding("commands", "ok", "sbatch, squeue, scancel and scontrol are there")
    return Finding(
        "commands",
        "failed",
        " ".join(f"{name} is missing, so Airflow cannot {_NEEDED_FOR[name]}." for name in lacking),
        "Put it on the PATH with the connection's login_setup, or give its path in commands.",
    )


def _accounting(reply: Reply) -> Finding:
    if reply.code == 0 and "JobID|" in reply.text:
        return Finding("accounting", "ok", "sacct answers")
    if reply.code == 0 or OUT_OF_REACH.search(reply.err):
        remedy = "Tell the site that slurmdbd does not answer. Until it does, jobs that have left the queue wait."
        return Finding("accounting", "failed", f"sacct does not answer: {reply.complaint}", remedy)
    return Finding(
        "accounting",
        "warning",
        f"None ({reply.complaint}). Verdicts rest on squeue and the jobs' exit records, and peak memory is unknown.",
        "Jobs run without it. If the site has accounting, give the path of sacct in the connection's commands.",
    )


def _limits(reply: Reply) -> Finding:
    if reply.code:
        detail = f"scontrol does not show them, so arrays are split at Slurm's default: {reply.complaint}"
        return Finding("limits", "warning", detail, "Ask the site to allow `scontrol show config`.")
    text = reply.text
    settings = {match[1] or match[3]: match[2] or match[4] for match in _SETTINGS.finditer(text)}
    detail = "; ".join([", ".join(f"{key}={value}" for key, value in settings.items()), *_caps(text)])
    if settings.get("MaxArraySize") in ("0", "1"):
        remedy = "Every job needs its own sbatch. For large stages, ask the site to raise MaxArraySize."
        return Finding("limits", "warning", detail, remedy)
    return Finding("limits", "ok", detail)


def _caps(text: str) -> Iterator[str]:
    """A limit that is not set has no number."""
    for kind, name, record in limits(text):
        if caps := dict(_CAP.findall(record)):
            yield f"{kind} {name}: {', '.join(f'{key}={value}' for key, value in caps.items())}"


def _partitions(reply: Reply) -> Finding:
    rows = dict.fromkeys(re.findall(r"^([^|\n]+?)(\*?)\|(\w+)\|(\S+)$", reply.text, re.MULTILINE))
    if reply.code or not rows:
        remedy = "Ask the site which partition you may use, and set it as resources.queue."
        return Finding("partitions", "warning", f"sinfo lists none: {reply.complaint}", remedy)
    detail = ", ".join(f"{name} ({'default, ' * len(star)}{state}, {limit})" for name, star, state, limit in rows)
    if any(star and state == "up" for _, star, state, _ in rows):
        return Finding("partitions", "ok", detail)
    remedy = "No default partition is up. Set resources.queue, in each job or in the connection's job_defaults."
    return Finding("partitions", "warning", detail, remedy)
