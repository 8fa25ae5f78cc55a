"""Brings a ledger of formats 1 to 3 to the current one. ``state/older_logs.py`` then converts what it points to."""

from typing import Any

from airflow_hpc_provider._core.model.outcomes import COMPLETED

_NEW_NAMES = {
    "barren": "empty_allocations",
    "deals": "preassigns",
    "doubted": "awaiting_evidence",
    "excused": "free_retries",
    "fruitful": "finished_a_job",
    "lends": "shares_results",
    "room": "submit_limit",
    "setbacks": "backoff_count",
}


def renamed(stored: dict[str, Any]) -> dict[str, Any]:
    """For a ledger, a trigger's event of format 1, or a part of either."""
    found = {_NEW_NAMES.get(key, key): value for key, value in stored.items()}
    found |= {key: renamed(found[key]) for key in ("current", "queue", "allocation") if found.get(key)}
    if isinstance(submissions := found.get("submissions"), dict):
        found["submissions"] = {token: renamed(each) for token, each in submissions.items()}
    elif submissions:
        found["submissions"] = list(map(renamed, submissions))
    return found


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    ledger = renamed(stored)
    growth, borrowed, large = ledger.pop("growth", None), ledger.pop("borrowed", ""), ledger.pop("large", False)
    logs: dict[str, Any] = {"verdicts": {COMPLETED: borrowed}, "reused": borrowed} if borrowed else {}
    if growth is not None:
        logs |= {"verdicts": growth.get("settled", {}), "results": {"entries": growth.get("reported", 0)}}
        ledger["search"] = {
            key: growth[key] for key in ("proposing", "answered", "stopped", "dropped") if key in growth
        }
        ledger |= {"gives_early": True, "has_grown": bool(growth.get("added"))}
    for submission in ledger.get("submissions", ()):
        if submission.get("allocation"):
            submission["allocation"]["lanes"] = _even_share(ledger.get("rules", {}))
    if ledger.get("revision"):
        journals = {key: growth[key] for key in ("id", "added", "reported") if key in growth} if growth else None
        logs["older"] = {"revision": ledger["revision"], "journals": journals, "in_folder": large}
    return ledger | {"logs": logs}


def _even_share(rules: dict[str, Any]) -> int:
    """These formats divided ``max_concurrent`` among all allocations beforehand."""
    pack = rules.get("pack") or {}
    nodes = rules.get("max_allocations", 1) * (pack.get("nodes") or 1)
    return int(max(min(pack.get("cpus") or 1, (rules.get("max_concurrent") or 2**32) // nodes), 1))
