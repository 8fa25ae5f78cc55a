"""How an argument makes its task follow another, and which instances of that one it means."""

from typing import Any

from airflow.sdk.definitions._internal.mixins import ResolveMixin

__all__ = ["ResolveMixin", "relevant_map_indexes"]


def relevant_map_indexes(ti: Any, upstream: Any) -> int | range | None:
    """None for all. Within a mapped task group, a task sees only the instances beside it."""
    found: int | range | None = ti.get_relevant_upstream_map_indexes(upstream, None, None)
    return found
