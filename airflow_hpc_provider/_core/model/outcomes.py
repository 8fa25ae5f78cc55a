"""The ways in which an attempt can end."""

COMPLETED = "completed"
#: Taken out of the queue before it could start, to be sent again. It is no attempt, and users never see it.
RECALLED = "recalled"
UPSTREAM_FAILED = "upstream_failed"
PRUNED, OVER_BUDGET = "pruned", "over_budget"
#: The stage has decided these, so they are never retried.
DECIDED = (UPSTREAM_FAILED, PRUNED, OVER_BUDGET)

# Every reason for which an attempt can fail, in words.
REASONS = {
    "exit_code": "exited with an error",
    "out_of_memory": "ran out of memory",
    "timeout": "ran out of time",
    "stalled": "wrote no log, report or file for policy.stall_timeout",
    "preempted": "was preempted",
    "node_failure": "lost its node",
    "rejected": "was refused by the scheduler",
    "missing_output": "did not write a required output",
    "bad_output": "wrote a result that cannot be used",
    "changed_input": "had an input that changed under it",
    "cancelled": "was cancelled",
    "lost": "left no evidence of how it ended",
    UPSTREAM_FAILED: "depends on a job that did not complete",
    PRUNED: "was pruned",
    OVER_BUDGET: "does not fit in what is left of policy.max_core_hours",
}

# A lost job may have run, a rejected one would be rejected again, and somebody wanted a cancelled one gone. An input
# that has changed stays so until the task's next try.
RETRIED_BY_DEFAULT = tuple(
    each for each in REASONS if each not in ("lost", "rejected", "cancelled", "changed_input", *DECIDED)
)


def status_of(outcome: str) -> str:
    if outcome in ("cancelled", RECALLED, *DECIDED):
        return "cancelled"
    return outcome if outcome == COMPLETED else "failed"
