"""A stage that shares its results lists its completed jobs in its folder, where later stages look for them.

The list's first line is the stage's ledger. Each other has a job's key, its slot, its outputs as they were, a digest
of its name, and the sums of its parts. The key is its digest, unless a job has been left out on the way to it.
"""

import contextlib
import graphlib
import json
import posixpath
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple

from airflow_hpc_provider._core.engine.decide import quorums
from airflow_hpc_provider._core.engine.state.logs import StageLogs
from airflow_hpc_provider._core.engine.state.store import ledger_text
from airflow_hpc_provider._core.model.faults import UnknownFormat
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.manifest import FrozenJob, digest_of
from airflow_hpc_provider._core.model.outcomes import COMPLETED
from airflow_hpc_provider._core.schedulers.base import Scheduler
from airflow_hpc_provider._core.staging.layout import root_of
from airflow_hpc_provider._core.staging.shared_folder import SharedFolder
from airflow_hpc_provider._core.transports.shell import join, quote
from airflow_hpc_provider.models.results import JobStatus, StageExecutionResult

_NEWEST_LISTS = 1000
_TASK_DIGITS = 16
# Takes a key and a name on each line, and then the lists' paths. Prints the newest line for each key, and before it
# its list's first line. For the other jobs it prints the newest sums under their name.
_SEARCH = """
BEGIN { FS = OFS = "\\t" }
!/\\// { wanted[$1] = $2; named[$2]; left++; next }
left {
    told = 0; list = $0
    getline ledger <list
    while ((getline <list) > 0) {
        if ($1 in wanted) {
            if (!told++) print list, ledger
            print; delete named[wanted[$1]]; delete wanted[$1]; left--
        } else if ($4 in named && named[$4] == "") named[$4] = $5
    }
    close(list)
}
END { for (name in named) if (named[name] != "") print "?", name, named[name] }"""


class Offer(NamedTuple):
    source: Ledger
    root: str
    slot: int
    #: The size and time of each output, by absolute path.
    stamps: dict[str, str]


async def write(logs: StageLogs, scheduler: Scheduler, result: StageExecutionResult) -> None:
    """At the end of a try."""
    ledger, folder = logs.ledger, scheduler.shared_folder
    if not ledger.shares_results or ledger.archived or folder is None:
        return
    await logs.load_jobs()
    lines, keys = dict[int, str](), keys_after_gaps(ledger, logs.jobs)

    async def note(statuses: Iterable[tuple[FrozenJob, JobStatus]]) -> None:
        paths = [
            (job, [f"{each.work_dir}/{path}" for path in each.outputs])
            for job, each in statuses
            if (each.status, each.stage_id, each.return_code) == (COMPLETED, ledger.stage_id, 0)
        ]
        found = await stamps(folder, [path for _, some in paths for path in some])
        for job, some in paths:
            own = json.dumps({path: found.get(path, "") for path in some})
            lines[job.slot] = f"{keys.get(job.slot, job.digest)}\t{job.slot}\t{own}\t{_name(job)}\t{job.part_sums}"

    # The result of a stage that was stopped has jobs that are not in its log.
    if result.job_statuses is not None:
        await note(zip(logs.jobs.values(), result.job_statuses, strict=True))
    else:
        async for some in logs.results.batches():
            await note((logs.jobs[each.slot], each.status) for each in some if each.slot in logs.jobs)
    if lines:
        await folder.put(ledger, _list_name(ledger), "\n".join([ledger_text(ledger), *lines.values(), ""]).encode())


def keys_after_gaps(ledger: Ledger, jobs: Mapping[int, FrozenJob]) -> dict[int, str]:
    """By slot, for the jobs that gather without some parent, and those that follow them."""
    gaps = {slot: gap for slot in ledger.quorums if (gap := quorums.left_out(ledger, slot))}
    if not gaps:
        return {}
    graph, keys = quorums.whole_graph(ledger), dict[int, str]()
    below = graph.descendants(gaps) | gaps
    for slot in graphlib.TopologicalSorter({each: below & graph.parents[each] for each in below}).static_order():
        missing = sorted(jobs[each].digest for each in gaps.get(slot, ()) if each in jobs)
        keys[slot] = digest_of(jobs[slot].digest, missing, sorted(keys[each] for each in below & graph.parents[slot]))
    return keys


async def search(
    folder: SharedFolder, ledger: Ledger, jobs: Mapping[str, FrozenJob]
) -> tuple[dict[int, Offer], dict[int, str]]:
    """For jobs by key. Gives offers by slot and, for jobs that have none, the ``part_sums`` of their namesakes."""
    parent, own = posixpath.split(root_of(ledger))
    pattern = f"completed-{'?' * _TASK_DIGITS}" if ledger.takes_from_any_task else _list_name(ledger)
    lists = f"printf '%s\\0' */{pattern} | xargs -0 ls -t -- 2>/dev/null | grep -vF -e {quote(f'{own}/')}"
    script = f"cd {quote(parent)} && {{ cat; {lists} | head -n {_NEWEST_LISTS}; }} | awk {quote(_SEARCH)}"
    slots = {(name := _name(job)): (job.slot, f"{key}\t{name}\n") for key, job in jobs.items()}
    offers, namesakes, source, root = {}, {}, None, ""
    for line in (await folder.transport.run(script, _piped(line for _, line in slots.values()))).text.splitlines():
        head, _, rest = line.partition("\t")
        # A list from a newer release, or one that is damaged, offers nothing.
        with contextlib.suppress(UnknownFormat, ValueError):
            if "/" in head:
                source = None
                found = Ledger.load(json.loads(rest))
                # Not a folder that has been copied or moved.
                source = found if (root := root_of(found)) == f"{parent}/{posixpath.dirname(head)}" else None
                # Without verdicts its jobs are read and judged again. Their keys cover what they gathered.
                found.logs.verdicts, found.quorums = {COMPLETED: found.logs.reused}, {}
            elif head == "?":
                name, sums = rest.split("\t")
                namesakes[slots[name][0]] = sums
            elif source:
                slot, outputs, *_ = rest.split("\t")
                offers[jobs[head].slot] = Offer(source, root, int(slot), dict(json.loads(outputs)))
    return await _without_unknown_images(folder, offers), namesakes


async def stamps(folder: SharedFolder, paths: Sequence[str]) -> dict[str, str]:
    if not paths:
        return {}
    reply = await folder.transport.run(
        f"printf '%s\\0' {join(paths)} | TZ=UTC0 xargs -0 stat -L --printf '%n\\0%s %y\\0'"
    )
    fields = reply.out.decode(errors="surrogateescape").split("\0")
    return dict(zip(fields[::2], fields[1::2], strict=False))


def _name(job: FrozenJob) -> str:
    return f"n{digest_of(job.name)}"


def _list_name(ledger: Ledger) -> str:
    """One for all runs of a task, or for a hook's stages of one name."""
    task = [ledger.origin.get(key) for key in ("airflow_url", "dag_id", "task_id")]
    return f"completed-{digest_of(task if ledger.origin else ledger.stage_name)[:_TASK_DIGITS]}"


async def _without_unknown_images(folder: SharedFolder, offers: Mapping[int, Offer]) -> dict[int, Offer]:
    """Under the first rules, a job that had an image has the digest of one that has none."""
    roots = {offer.root for offer in offers.values() if offer.source.digest_rules == 1}
    grep = "grep -rqs ' hpc_image=' \"$root\"/revisions/*/{specs,packed}"
    script = f'for root in {join(roots)}; do ! {grep} || echo "$root"; done'
    doubtful = set((await folder.transport.run(script)).text.splitlines()) if roots else set()
    return {slot: offer for slot, offer in offers.items() if offer.root not in doubtful}


async def _piped(lines: Iterable[str]) -> AsyncIterator[bytes]:
    yield "".join(lines).encode()
