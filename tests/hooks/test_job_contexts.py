"""`job_id` and `job_context`, as the AID2E runner takes them."""

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish


class Context(list):
    def xcom_push(self, key, value):
        self.append((key, value))


@pytest.fixture
def hook(make_hook, tmp_path):
    return make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path), "cpus": 4, **QUICK}})


def test_a_job_goes_by_its_own_id_and_its_context_is_told_once(hook):
    good, stuck = Context(), Context()
    jobs = [
        Job(job_id="trial-1", function="builtins:str", params={"object": 7}, job_context=good),
        Job(job_id="trial-2", name="stuck", command="sleep 300", job_context=stuck),
    ]
    stage_id = hook.submit_stage("s", jobs, FAST)
    assert hook.cancel_job(stage_id, "trial-2")
    finish(hook, stage_id)

    assert [job.job_id for job in hook.get_stage_results(stage_id).job_statuses] == ["trial-1", "trial-2"]
    assert hook.check_status(stage_id, "trial-1").status == "completed"
    assert [key for key, _ in good] == ["objectives", "results_details"]
    assert (good[0][1], good[1][1]["status"]) == ("7", True)
    assert [(key, value["status"]) for key, value in stuck] == [("results_details", False)]


@pytest.mark.parametrize(
    ("fields", "said"), [({"job_id": "same"}, "used 2 times"), ({"job_context": {}}, "needs a method xcom_push")]
)
def test_bad_ids_and_contexts_are_refused(hook, fields, said):
    with pytest.raises(InvalidStage, match=said):
        hook.submit_stage("s", [Job(command="true", **fields)] * 2)


def test_a_task_refuses_a_context():
    with pytest.raises(InvalidStage, match="only for a hook"):
        job_specs([Job(command="true", job_context=Context())])


def test_a_refused_add_jobs_changes_no_context(hook, trace):
    first, refused = Context(), Context()
    jobs = [Job(name="a", command=trace.wait, job_context=first), Job(name="b", command="true")]
    stage_id = hook.submit_stage("s", jobs, FAST)
    with pytest.raises(InvalidStage, match="used 2 times"):
        hook.add_jobs(stage_id, [Job(name=name, command="true", job_context=refused) for name in "abc"])
    hook.add_jobs(stage_id, [Job(name="c", command="true")])
    trace.go()
    finish(hook, stage_id)

    assert ([key for key, _ in first], refused) == (["objectives", "results_details"], [])
