"""The errors that steer the engine, beside the public ones."""

from collections.abc import Callable

from airflow_hpc_provider.exceptions import ClusterUnreachable, HpcError, InvalidStage


class UnreadableReply(ClusterUnreachable):
    """The scheduler answers, but not as we expect. That may pass like an outage, but is not waited out for long."""


class AccessDenied(ClusterUnreachable):
    """The credentials or the host's identity were rejected. Sites ban those who keep trying."""

    #: False once there are other credentials to try.
    stands: Callable[[], bool] = staticmethod(lambda: True)


class LoginRejected(AccessDenied):
    """It is our credentials that were rejected, so new ones may help."""


class CredentialExpired(ClusterUnreachable):
    """An outage that ends with a renewal. Until then, asking again does not trouble the site."""


class UnknownHost(ClusterUnreachable):
    """The host's name does not resolve: a typo at first contact, an outage afterwards."""


class WrongExtra(InvalidStage):
    """A connection has an unknown or invalid extra. A live stage waits for it to be mended, as in an outage."""

    def __init__(self, message: str, outage_limit: float = 0) -> None:
        super().__init__(message)
        self.outage_limit = outage_limit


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
