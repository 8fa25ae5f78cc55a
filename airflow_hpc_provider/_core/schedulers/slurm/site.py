"""What Slurm tells of its site: clusters, caps, and the rest of ``airflow hpc check``."""

import re
from collections.abc import Iterator

from airflow_hpc_provider._core.model.findings import Finding
from airflow_hpc_provider._core.model.manifest import FrozenJob
from airflow_hpc_provider._core.model.slots import parse_ranges
from airflow_hpc_provider._core.schedulers.batch.site import NOT_TAKEN, Cap, SiteQuestions
from airflow_hpc_provider._core.schedulers.batch.terms import Query, Ticket
from airflow_hpc_provider._core.schedulers.slurm import options
from airflow_hpc_provider._core.schedulers.slurm.commands import Commands
from airflow_hpc_provider._core.schedulers.slurm.replies import OUT_OF_REACH, QUEUE_OPTIONS
from airflow_hpc_provider._core.transports.base import Reply

_NEEDED_FOR = {"scancel": "cancel jobs", "scontrol": "read the site's limits or move throttles"}
_SETTINGS = re.compile(r"^(MaxArraySize|MaxJobCount)\s*=\s*(\d+)|\b(max_array_tasks)=(\d+)", re.MULTILINE)
_CAP = re.compile(r"\b((?:Max|Grp)(?:Submit)?Jobs(?:PU)?|MaxWallPJ)=(\d+)")
_SHOW_CAPS = 'show assoc_mgr users="$(id -un)" flags=assoc,qos'
# What a refusal calls a cap, and where scontrol shows it.
_CAPS = {
    "AssocMaxSubmitJobLimit": ("account", "MaxSubmitJobs"),
    "AssocGrpSubmitJobsLimit": ("account", "GrpSubmitJobs"),
    "QOSMaxSubmitJobPerUserLimit": ("QOS", "MaxSubmitJobsPU"),
    "QOSGrpSubmitJobsLimit": ("QOS", "GrpSubmitJobs"),
    "MaxSubmitJobsPerAccount": ("QOS", "MaxSubmitJobsPA"),
}


class SlurmSite(SiteQuestions):
    login_clusters = 'echo "$SBATCH_CLUSTERS"'

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.queues = f"{commands.run('sinfo')} --all --noheader --format=%R"

    def clusters(self, job: FrozenJob | None, from_login: list[str]) -> list[str]:
        """As for sbatch, the environment outranks a directive. The connection's stands in for the environment's."""
        given, own = (
            (options.settings(each, job.request).get("clusters") for each in (None, job.header)) if job else ("", "")
        )
        named = given or (None if own and from_login else own or self._commands.cluster)
        return named.split(",") if named else from_login

    def parts(self, job: FrozenJob) -> int:
        array = re.match(r"\d{1,7}(?:[,:-]\d{1,7})*", options.settings(job.header, job.request).get("array", ""))
        return max(len(set(parse_ranges(array[0]))), 1) if array else 1

    def caps(self, ticket: Ticket, refusal: str) -> Query[list[Cap]] | None:
        command = f"id -un; {self._commands.run('scontrol', ticket.cluster)} {_SHOW_CAPS}"
        return Query(command, lambda reply: _read_caps(reply.text, refusal))

    def sample(self, script: str) -> str:
        # It is cancelled by name, in case the reply is lost. Should that fail too, Slurm drops it at its deadline.
        run, held = self._commands.run, "--hold --time=1 --deadline=now+10minutes --output=/dev/null"
        return (
            f"hpc_name=airflow-hpc-check-$$-$RANDOM; {run('sbatch')} {held} --job-name=$hpc_name {script} >&2\n"
            f"hpc_code=$?; {run('squeue')} {QUEUE_OPTIONS}; hpc_listed=$?\n"
            f'{run("scancel")} --user="$(id -un)" --name=$hpc_name >&2; exit $((hpc_code ? {NOT_TAKEN} : hpc_listed))'
        )

    def checks(self) -> list[Query[Finding]]:
        run, program = self._commands.run, self._commands.program
        return [
            Query(
                "\n".join(f"command -v {program(name)} >/dev/null || echo {name}" for name in _NEEDED_FOR), _commands
            ),
            Query(f"{run('sacct')} --allocations --parsable2 --starttime=now --format=JobID,State", _accounting),
            Query(f"id -un; {run('scontrol')} show config || exit; {run('scontrol')} {_SHOW_CAPS}; exit 0", _limits),
            Query(f"{run('sinfo')} --noheader --format='%P|%a|%l'", _partitions),
        ]


def _records(text: str) -> Iterator[tuple[str, str, str]]:
    """From the user's name and ``scontrol show assoc_mgr``: the kind, name and text of each record that may apply."""
    user, _, text = text.partition("\n")
    records = re.split(r"^(?=ClusterName=|QOS=)", text, flags=re.MULTILINE)[1:]
    groups = {found[1]: record for record in records if (found := re.search(r" Account=(\S+) UserName= ", record))}
    for record in records:
        if qos := re.match(r"QOS=([^(\s]+)", record):
            yield "QOS", qos[1], record
        elif own := re.search(rf"Account=(\S+) UserName={re.escape(user)}\(", record):
            yield "account", (name := own[1]), record
            while name in groups:
                yield "account", name, (group := groups.pop(name))
                name = "".join(re.findall(r"ParentAccount=([^(\s]+)", group))


def _read_caps(text: str, refusal: str) -> list[Cap]:
    kind, key = next((place for word, place in _CAPS.items() if word in refusal), (None, None))
    return [
        Cap(f"{key} of {kind} {name}", int(limit), int(used))
        for each, name, record in _records(text)
        if each == kind
        for limit, used in re.findall(rf"\b{key}=(\d+)\((\d+)\)", record)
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
    for kind, name, record in _records(text):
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
