"""Brings a ledger of formats 1 to 3 to the current one. ``state/older_logs.py`` then converts what it points to."""

from typing import Any

from airflow_hpc_provider._core.model.outcomes import COMPLETED


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    ledger = dict(stored)
    growth, borrowed, large = ledger.pop("growth", None), ledger.pop("borrowed", ""), ledger.pop("large", False)
    logs: dict[str, Any] = {"verdicts": {COMPLETED: borrowed}, "reused": borrowed} if borrowed else {}
    if growth is not None:
        logs |= {"verdicts": growth.get("settled", {}), "results": {"entries": growth.get("reported", 0)}}
        ledger["search"] = {
            key: growth[key] for key in ("proposing", "answered", "stopped", "dropped") if key in growth
        }
        ledger |= {"gives_early": True, "has_grown": bool(growth.get("added"))}
    if ledger.get("revision"):
        journals = {key: growth[key] for key in ("id", "added", "reported") if key in growth} if growth else None
        logs["older"] = {"revision": ledger["revision"], "journals": journals, "in_folder": large}
    return ledger | {"logs": logs}
