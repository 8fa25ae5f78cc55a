"""The scheduler's word on a job, weighed against the job's own exit record."""

import pytest

from airflow_hpc_provider._core.model.observations import Observation
from airflow_hpc_provider._core.staging.records import Record
from airflow_hpc_provider._core.staging.verdict import Evidence, verdict


def record(code=0, term=False, late=False, missing=False):
    return Record(code, term, late, missing, 0, 1, (), 100, 160, 0)


@pytest.mark.parametrize(
    ("said", "own", "more", "ending"),
    [
        ("completed", record(), {}, "completed"),
        ("completed", record(missing=True), {}, "missing_output"),
        ("completed", record(term=True), {}, "cancelled"),
        ("completed", None, {}, "lost?"),
        ("completed", record(), {"restarts": 1}, "lost?"),
        (None, record(3), {}, "exit_code"),
        (None, None, {"logged": "timeout"}, "timeout"),
        (None, None, {"unrecorded": Observation("cancelled")}, "cancelled"),
        ("running", record(), {}, "completed?"),
        ("unknown", record(), {}, "lost?"),
        ("preempted", record(), {}, "preempted"),
        ("cancelled", record(), {"logged": "out_of_memory"}, "out_of_memory"),
        ("cancelled", record(), {"logged": "timeout"}, "cancelled"),
        ("exit_code", record(), {}, "exit_code"),
        ("exit_code", record(late=True), {}, "timeout"),
        ("exit_code", None, {}, "exit_code?"),
        ("exit_code", record(term=True), {"walltime": 60}, "timeout"),
        ("exit_code", record(term=True), {"walltime": 600}, "exit_code"),
        ("node_failure", record(3), {"explained_by": ["exit_code"]}, "exit_code"),
        ("node_failure", record(), {"explained_by": ["exit_code"]}, "node_failure"),
    ],
)
def test_ending_and_whether_more_evidence_is_awaited(said, own, more, ending):
    seen = verdict(Evidence(said and Observation(said), own, **more))
    assert seen.state + "?" * seen.provisional == ending
