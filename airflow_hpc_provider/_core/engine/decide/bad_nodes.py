"""Which nodes a submission should stay off. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Set

from airflow_hpc_provider._core.model import hosts
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.outcomes import COMPLETED, status_of
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission

Nodes = tuple[str, ...]

# So many jobs must have failed on a node, and completed elsewhere, before the whole stage avoids it.
_TO_CONVICT = 2
# Each different list takes a submission of its own.
_MOST_LISTS = 5
_MOST_NOTED, _MOST_KEPT = 200, 20


def note(ledger: Ledger, submission: Submission, slots: Set[int], outcome: str, nodes: str | None) -> None:
    """Where some attempts ran. Most complete at once, and the ledger does not grow for those."""
    if not nodes:
        return
    is_wanted = outcome != COMPLETED or submission.attempt > submission.slice
    if is_wanted and (nodes in submission.nodes or len(submission.nodes) < _MOST_NOTED):
        submission.nodes.setdefault(nodes, Slots()).update(slots)
    passed = ledger.current.passed_on
    for node in hosts.expanded(nodes):
        if outcome == COMPLETED and node in passed:
            passed[node] += len(slots)
        elif status_of(outcome) == "failed" and len(passed) < _MOST_NOTED:
            passed.setdefault(node, 0)


def of_stage(ledger: Ledger) -> set[str]:
    """Those that have failed more jobs which then completed elsewhere than they have completed since."""
    found = set()
    for node, failed in failures(ledger).items():
        elsewhere = Slots.joined(
            slots & submission.ended_by([COMPLETED])
            for submission in ledger.submissions
            for nodes, slots in submission.nodes.items()
            if node not in hosts.expanded(nodes)
        )
        if len(failed & elsewhere) >= max(_TO_CONVICT, ledger.current.passed_on.get(node, 0) + 1):
            found.add(node)
    return found


def is_evidence(ledger: Ledger, submission: Submission) -> bool:
    """Whether it must stay in the ledger, as one of the latest that show where a job failed or a retry ended."""
    if not submission.nodes or not (
        submission.attempt > 1 or any(status_of(each) == "failed" for each in submission.ended)
    ):
        return False
    return any(each is submission for each in [each for each in ledger.submissions if each.nodes][-_MOST_KEPT:])


def for_jobs(ledger: Ledger, due: Collection[int]) -> dict[int, Nodes]:
    """By slot, for those that have any. Never a list that the scheduler has refused, unless they go to runners."""
    refused = set() if ledger.rules.pack else set(ledger.current.unavoidable)
    common = of_stage(ledger)
    own: dict[int, set[str]] = defaultdict(set)
    for node, slots in failures(ledger).items():
        for slot in slots & due:
            own[slot].add(node)
    lists = {slot: _sorted(nodes | common) for slot, nodes in own.items()}
    frequent = {each for each, _ in Counter(lists.values()).most_common(_MOST_LISTS)} - refused
    usual = () if _sorted(common) in refused else _sorted(common)
    return {
        slot: nodes
        for slot in (due if usual else lists)
        if (nodes := lists[slot] if lists.get(slot) in frequent else usual)
    }


def for_allocations(ledger: Ledger, queues: Iterable[Submission]) -> Nodes:
    """Those that its ``queues`` avoid, and those of allocations that broke down or failed without finishing a job."""
    broken = (
        nodes
        for submission, own in ledger.allocations()
        if submission.ended_by(["node_failure", *([] if own.finished_a_job else ["exit_code"])])
        for nodes in submission.nodes
    )
    avoided = (*map(hosts.expanded, broken), *(each.avoid for each in queues))
    nodes = _sorted(of_stage(ledger).union(*avoided))
    return () if nodes in ledger.current.unavoidable else nodes


def blameless(ledger: Ledger) -> list[str | int]:
    """The end of a slice is no failure, and a node does not preempt."""
    return ["preempted", *ledger.rules.continue_on]


def failures(ledger: Ledger) -> dict[str, Slots]:
    """By node, the jobs that have failed on it."""
    found: dict[str, Slots] = defaultdict(Slots)
    for submission in (each for each in ledger.submissions if each.nodes and not each.allocation):
        failed = submission.ended_by([each for each in submission.ended if status_of(each) == "failed"])
        failed -= submission.ended_by(blameless(ledger))
        for nodes, slots in submission.nodes.items():
            for node in hosts.expanded(nodes) if not slots.isdisjoint(failed) else ():
                found[node] |= slots & failed
    return found


def _sorted(nodes: set[str]) -> Nodes:
    return tuple(sorted(nodes)[:_MOST_NOTED])
