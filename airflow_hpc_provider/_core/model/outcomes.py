"""The ways in which an attempt can end."""

COMPLETED = "completed"
#: Taken out of the queue before it could start, to be sent again. It is no attempt, and users never see it.
RECALLED = "recalled"

# Every reason for which an attempt can fail, in words.
REASONS = {
    "exit_code": "exited with an error",
    "out_of_memory": "ran out of memory",
    "timeout": "ran out of time",
    "preempted": "was preempted",
    "node_failure": "lost its node",
    "rejected": "was refused by the scheduler",
    "missing_output": "did not write a required output",
    "bad_output": "wrote a result that cannot be used",
    "cancelled": "was cancelled",
    "lost": "left no evidence of how it ended",
}

# A lost job may have run, a rejected one would be rejected again, and somebody wanted a cancelled one gone.
RETRIED_BY_DEFAULT = tuple(reason for reason in REASONS if reason not in ("lost", "rejected", "cancelled"))


def status_of(outcome: str) -> str:
    return outcome if outcome in (COMPLETED, "cancelled") else "failed"
