"""The part of the contract that is about packing."""

import pytest

from airflow_hpc_provider import Job
from tests.contract.campaigns import FAST, GO_BACK, TELL, by_name
from tests.rigs.waiting import wait_for

PACKED = {**FAST, "pack": {"cpus": 2}}


class Packing:
    @pytest.fixture
    def at_home(self, hook, monkeypatch, tmp_path):
        """What comes back from allocations that share no folder is kept in the home folder."""
        monkeypatch.setenv("HOME", str(tmp_path))

    @pytest.mark.usefixtures("at_home")
    def test_packed_jobs_each_run_once_and_have_their_own_verdicts(self, hook, site, trace):
        makes = f"{GO_BACK}; tr a-z A-Z <in >out"
        jobs = [
            *(Job(name=f"x{x}", command=f"{trace.count}; {TELL}", params={"x": x}) for x in range(6)),
            Job(name="bad", command=f"{trace.count}; echo why >&2; exit 3"),
            Job(name="maker", command=makes, inputs={"text": "made", "path": "in"}, outputs="out"),
            Job(name="user", command="cat out", inputs={"job": "maker", "source": "out"}),
        ]
        result = hook.run_stage("s", jobs, PACKED)
        *trials, bad, maker, user = result.job_statuses
        assert [each.objectives for each in trials] == [{"x": x} for x in range(6)], result.error_message
        assert (bad.reason, bad.return_code, bad.stderr) == ("exit_code", 3, "why\n")
        assert (maker.outputs, user.stdout) == ({"out": "MADE"}, "MADE")
        assert trace.runs() == ["bad", *(f"x{x}" for x in range(6))]
        assert {each.native_id for each in trials} == {bad.native_id} != {None}
        wait_for(lambda: not site.live_jobs())

    @pytest.mark.usefixtures("at_home")
    def test_cancelling_a_packed_stage_leaves_nothing_running(self, hook, site, trace):
        stage_id = hook.submit_stage("s", [Job(command=trace.linger)] * 3, PACKED)
        wait_for(lambda: len(trace.runs()) == 2)
        assert hook.cancel_stage(stage_id)
        wait_for(lambda: not site.live_jobs() and not trace.survivors())
        assert set(by_name(hook.get_stage_results(stage_id)).values()) == {"cancelled"}
        assert len(trace.runs()) == 2
