"""A ledger leaves out each field that is at its default, so format 1 is its fields' names and their defaults."""

import json

import pytest

from airflow_hpc_provider.hooks.local import LocalHook

LATER = 4_000_000_000
REASONS = ["exit_code", "out_of_memory", "timeout", "preempted", "node_failure", "missing_output", "bad_output"]
# No job of a ledger from before stall_timeout can have this reason.
REASONS.insert(3, "stalled")
FORMER_NAMES = {"submit_limit": "room", "backoff_count": "setbacks", "awaiting_evidence": "doubted"}
# Each field's default, and another value.
RULES = {
    "max_concurrent": (None, 3),
    "retry_max": (0, 2),
    "retry_on": (REASONS, ["lost"]),
    "max_memory": (None, 1024),
    "max_walltime": (None, 60),
    "timeout_sec": (None, 90),
    "poll_interval": (30, 1),
    "min_success_ratio": (1, 0.5),
    "fail_fast": (False, True),
    "cleanup": ("never", "on_success"),
}
CURRENT = {
    "number": (1, 2),
    "max_tries": (0, 3),
    "deadline": (None, LATER),
    "startup": (0, 1.5),
    "opening": (True, False),
    "cleared": (False, True),
    "adopted": ("", "0"),
    "withdrawn": ("", "3"),
    "cancelled_at": (None, LATER),
    "room": (None, 4),
    "not_before": (0, LATER),
    "setbacks": (0, 1),
    "stalled_since": (None, LATER),
    "worked_at": (0, 5),
    "trigger_crashes": (0, 1),
}
SUBMISSION = {
    "native_id": (None, "8"),
    "throttle": (None, 2),
    "handle": ({}, {"any": ["note"]}),
    "sends": (1, 2),
    "running": ("", "1"),
    "ended": ({}, {"rejected": "3"}),
    "notes": ({}, {"rejected": "why"}),
    "doubted": ({}, {str(LATER): "2"}),
    "cancelling": ("", "1"),
}
LEDGER = {
    "origin": ({}, {"dag_id": "d"}),
    "single": (False, True),
    "revision": (None, "0a1b2c3d"),
    "slots": ("", "0-3"),
    "next_slot": (0, 4),
    "batch_limit": (1, 1000),
    "looked_at": (0, 7),
    "gone_since": (None, LATER),
    "archived": (False, True),
}


@pytest.mark.parametrize("at_defaults", [True, False])
def test_ledger_is_stored_again_with_all_but_its_defaults(at_defaults, monkeypatch, tmp_path):
    def ledger(fields):
        sent = {"attempt": 1, "try_number": 1, "submitted_at": 1}
        submissions = [
            {"token": "a" * 16, "slots": "0", "native_id": "7", **sent},
            {"token": "b" * 16, "slots": "1-3", **sent, **fields(SUBMISSION)},
        ]
        names = {"version": 1, "stage_id": "c" * 32, "stage_name": "s", "scheduler": "local", "conn_id": "down"}
        parts = {"rules": fields(RULES), "current": fields(CURRENT), "submissions": submissions}
        return {**names, "handle": {"folder": str(tmp_path)}, **parts, **fields(LEDGER)}

    # With the scheduler out of reach, a look changes nothing but the time since which it has been.
    connection = {"conn_type": "local", "extra": {"commands": {"python3": "false"}}}
    monkeypatch.setenv("AIRFLOW_CONN_DOWN", json.dumps(connection))
    written = ledger(lambda table: {name: values[not at_defaults] for name, values in table.items()})
    (tmp_path / "format-1").touch()
    (tmp_path / written["stage_id"]).mkdir()
    file = tmp_path / written["stage_id"] / "ledger.json"
    file.write_text(json.dumps(written | {"unknown": "dropped when it is stored again"}))
    jobs = [{"name": f"j{n}", "index": n, "slot": n, "digest": str(n), "request": {}} for n in range(4)]
    file.with_name(f"manifest-{written.get('revision')}.json").write_text(json.dumps(jobs))
    LocalHook("down", state_dir=tmp_path).check_stage_status(written["stage_id"])

    stored = json.loads(file.read_text(), object_hook=lambda own: {FORMER_NAMES.get(k, k): v for k, v in own.items()})
    stored["version"] = 1
    assert stored.pop("logs", {"jobs": {"entries": 0}})["jobs"]["entries"] == (0 if at_defaults else 4)
    if at_defaults:
        del stored["current"]["stalled_since"]
    assert {"rules": {}} | stored == (ledger(lambda table: {}) if at_defaults else written)
