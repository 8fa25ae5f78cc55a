"""What a task or a hook raises. Each class can be named in one of Airflow's retry policies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_hpc_provider.models.results import StageExecutionResult

__all__ = [
    "ClusterUnreachable",
    "HpcError",
    "InvalidStage",
    "NodeFailure",
    "OutOfMemory",
    "OutcomeUnknown",
    "Preempted",
    "StageFailed",
    "StageTimeout",
    "StopStage",
    "TimedOut",
]


class HpcError(Exception):
    """The base of every error of this provider."""


class InvalidStage(HpcError):
    """The stage or its connection cannot work as written, so trying again is of no use."""


class ClusterUnreachable(HpcError):
    """The cluster did not answer, or did not let us in."""


class OutcomeUnknown(HpcError):
    """A job may or may not exist, and the scheduler cannot tell which."""


class StageTimeout(HpcError):
    """A hook's ``timeout`` has passed."""


class StopStage(Exception):
    """For ``propose`` to raise: the stage ends, and its live jobs are cancelled. It is no error."""


class StageFailed(HpcError):
    """The stage ended with too few completed jobs. ``result`` describes every job."""

    def __init__(self, message: str, result: StageExecutionResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


class OutOfMemory(StageFailed):
    """Every failed job ran out of memory."""


class TimedOut(StageFailed):
    """Every failed job ran out of time."""


class Preempted(StageFailed):
    """Every failed job was preempted."""


class NodeFailure(StageFailed):
    """Every failed job lost its node."""
