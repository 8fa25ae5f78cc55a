"""What the API server told a worker about its task's earlier turns and tries."""

from typing import Any


def may_have_jobs(ti: Any) -> bool:
    """Whether a worker is running the task, and not for its first turn."""
    return _from_server(ti) is not None and (is_resumed(ti) or ti.try_number > 1)


def is_resumed(ti: object) -> bool:
    return bool(getattr(_from_server(ti), "next_method", None))


def wiped_xcom_keys(ti: object) -> list[str]:
    """The keys that the try before this one left."""
    return list(getattr(_from_server(ti), "xcom_keys_to_clear", None) or ())


def _from_server(ti: object) -> Any:
    return getattr(ti, "_ti_context_from_server", None)
