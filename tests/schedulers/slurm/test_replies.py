"""The parsers, on what each real release has said."""

import json

import pytest

from airflow_hpc_provider._core.model.faults import UnreadableReply
from airflow_hpc_provider._core.schedulers.batch.login_node import by_token
from airflow_hpc_provider._core.schedulers.refusals import Refusal, meaning_of
from airflow_hpc_provider._core.transports.base import Reply
from tests.schedulers.slurm.record import DIALECT, FOLDER, ticket


@pytest.fixture(params=["20.11", "22.05", "24.11", "26.05"])
def said(request):
    return json.loads((FOLDER / f"{request.param}.json").read_text())


def reply(saved):
    return Reply(saved["code"], saved["out"].encode(), saved["err"])


def test_queue_gives_each_jobs_state_and_code_by_its_token(said):
    rows = by_token(DIALECT.queue([]).read(reply(said["squeue"])))
    assert {token: {row.id for row in group} for token, group in rows.items()} == {
        token: {id_} for token, id_ in said["ids"].items()
    }
    ok, failed, crashed, waiting, array, doomed = (rows[token] for token in said["ids"])
    assert [(row.observation.state, row.code) for row in ok + failed + crashed] == [
        ("completed", 0),
        ("exit_code", 3),
        ("exit_code", 139),
    ]
    assert sorted((row.elements, row.observation.state) for row in array) == [([1], "running"), ([2, 3, 4], "queued")]
    assert (waiting[0].observation.note, doomed[0].observation.state) == (
        "the partition is down (PartitionDown)",
        "cancelled",
    )


def test_history_gives_the_same_endings(said):
    rows = DIALECT.history([ticket(*each) for each in said["ids"].items()]).read(reply(said["sacct"]))
    endings = {row.id: (row.observation.state, row.code) for row in rows}
    ok, failed, crashed, *_, doomed = said["ids"].values()
    assert [endings[ok], endings[failed], endings[crashed]] == [("completed", 0), ("exit_code", 3), ("exit_code", 139)]
    assert endings[doomed][0] == "cancelled"


def test_refusals_are_told_by_what_they_mean(said):
    kinds = {"partition": Refusal.FINAL, "time": Refusal.FINAL, "array": Refusal.ARRAY_SIZE}
    kinds |= {"association": Refusal.OWN_CAP, "qos": Refusal.OWN_CAP, "group": Refusal.FULL}
    assert {name: meaning_of(said[name]["err"], DIALECT.refusals) for name in kinds} == kinds


@pytest.mark.parametrize("on", ["association", "qos", "group"])
def test_the_cap_behind_a_refusal_is_found(said, on):
    caps = DIALECT.site.caps(ticket("0" * 16, "1"), said[on]["err"]).read(reply(said[f"caps of {on}"]))
    assert (7, 5) in [(cap.limit, cap.used) for cap in caps]


def test_row_of_ours_in_a_new_shape_is_quoted(said):
    changed = {**said["squeue"], "out": said["squeue"]["out"].replace("|FAILED|", "|FAILED|exit=")}
    with pytest.raises(UnreadableReply, match=r"FAILED\|exit="):
        DIALECT.queue([]).read(reply(changed))
