"""The errors that steer the engine, beside the public ones.

Four kinds drive all retrying: ``InvalidStage`` is final, ``QueueFull`` is waited for, ``ClusterUnreachable``
is backed off from, and ``OutcomeUnknown`` is looked up but never blindly repeated.
"""

from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError


class QueueFull(HpcError):
    """The site accepts no more jobs for now. Nothing was submitted.

    Where they are known, ``room`` is how many jobs it would take, and ``limit`` how many it allows in all.
    """

    def __init__(self, message: str, room: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.room, self.limit = room, limit


class UnreadableReply(ClusterUnreachable):
    """The scheduler answers, but not as we expect. That may pass like an outage, but is not waited out for long."""


class AccessDenied(ClusterUnreachable):
    """The credentials or the host's identity were rejected. Sites ban those who keep trying."""


class UnknownHost(ClusterUnreachable):
    """The host's name does not resolve: a typo at first contact, an outage afterwards."""


class StageGone(HpcError):
    """What the cluster held for the stage has been deleted."""


class UnknownFormat(HpcError):
    """Stored state that this release cannot read. Its jobs must be left alone."""


def require_format(what: str, found: object, known: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= known:
        raise UnknownFormat(
            f"{what} has format {found!r}, but this release of airflow-hpc-provider reads up to {known}. "
            "No job was cancelled. Upgrade the provider on every worker and triggerer."
        )
