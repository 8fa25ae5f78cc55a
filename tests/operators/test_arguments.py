"""What the operator makes of its arguments, with no Airflow running."""

import json
import os
import pickle
import subprocess
import sys
import traceback
from datetime import UTC, datetime
from types import SimpleNamespace

import jinja2
import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider.exceptions import ClusterUnreachable, InvalidStage, StageFailed
from airflow_hpc_provider.operators.slurm import SlurmOperator
from airflow_hpc_provider.testing._sshd import Sshd


class StateStore(dict):
    def set(self, key, value, retention):
        self[key] = value

    def delete(self, key):
        self.pop(key, None)


@pytest.fixture
def execute(monkeypatch, slurm):
    """Runs a task's first turn in this process, on the real Slurm."""

    def run(extras=None, before=lambda operator: None, **arguments):
        monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(slurm.connection(**(extras or {}))))
        operator = SlurmOperator(**{"task_id": "stage", "conn_id": "cluster", **arguments})
        ti = SimpleNamespace(dag_id="d", run_id="r", task_id="stage", map_index=-1, try_number=1, max_tries=3)
        ti.task, ti.dag_version_id, ti.xcom_push = operator, "v", lambda key, value: None
        ti.start_date = datetime.now(UTC)
        before(operator)
        return operator.execute({"ti": ti, "task_state_store": StateStore()})

    return run


def rendered(**arguments):
    with DAG("d"):
        operator = SlurmOperator(task_id="t", **arguments)
    operator.render_template_fields({"n": 4})
    return operator


@pytest.mark.parametrize(
    ("arguments", "found"),
    [({}, "none"), ({"command": "x", "jobs": []}, "command and jobs"), ({"job": {}, "jobs": []}, "job and jobs")],
)
def test_wrong_combination_is_refused_when_the_dag_is_parsed(arguments, found):
    with pytest.raises(InvalidStage, match=rf"exactly one of command, job, jobs and jobs_from \(found {found}\)"):
        SlurmOperator(task_id="t", **arguments)


def test_wrong_combination_is_refused_by_partial():
    with DAG("d"), pytest.raises(InvalidStage, match="found command and job"):
        SlurmOperator.partial(task_id="t", command="x", job={})


def test_wrong_combination_that_only_expanding_shows_is_not_retried():
    with DAG("d"):
        mapped = SlurmOperator.partial(task_id="t", command="x").expand(job=[{}])
    with pytest.raises(AirflowFailException, match="found command and job"):
        mapped.unmap({"job": {}})


@pytest.mark.parametrize(("variable", "expected"), [(None, "True"), ("false", "False"), ("true", "True")])
def test_default_deferrable_is_followed_only_where_it_was_chosen(tmp_path, variable, expected):
    (tmp_path / "airflow.cfg").write_text("[operators]\ndefault_deferrable = False\n")  # as Airflow generates it
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path)}
    env |= {"AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": variable} if variable else {}
    script = f"from {SlurmOperator.__module__} import *; print(SlurmOperator(task_id='t', command='x').deferrable)"
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == expected


def test_subclass_may_work_its_jobs_out_later():
    class Later(SlurmOperator):
        pass

    assert Later(task_id="t").jobs is None


@pytest.mark.parametrize("make", [SlurmOperator, SlurmOperator.partial], ids=["plain", "partial"])
@pytest.mark.parametrize("where", ["operator", "task's default_args", "DAG's default_args"])
def test_operator_level_resources_are_refused_with_the_remedy(make, where):
    given = {"resources": Resources(gpus=1, memory="16GB")}
    arguments = {"operator": given, "task's default_args": {"default_args": given}}.get(where, {})
    with DAG("d", default_args={} if arguments else given), pytest.raises(InvalidStage, match=r"job_defaults=Job\("):
        make(task_id="t", command="x", **arguments)


def test_upstream_outputs_anywhere_inside_make_dependencies():
    with DAG("d"):
        a, b, c, d = (task(task_id=name)(lambda: 1)() for name in "abcd")
        plain = SlurmOperator(
            task_id="plain", job=Job(command=a, resources=Resources(cpus=b)), policy=Policy(retry_max=c)
        )
        mapped = SlurmOperator.partial(task_id="mapped", job_defaults=Job(env={"A": a})).expand(command=d)
    assert plain.upstream_task_ids == {"a", "b", "c"}
    assert mapped.upstream_task_ids == {"a", "d"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bash run.sh", "bash run.sh"),
        ("echo ${#a[@]}\r\n", "echo ${#a[@]}\r\n"),
        ("echo ${#a[@]} {{ n }}\n", "echo ${#a[@]} 4\n"),
        ("bash {{ n }}.sh", "bash 4.sh"),
        ("{% raw %}docker ps --format {{.ID}}{% endraw %}", "docker ps --format {{.ID}}"),
    ],
)
def test_shell_text_survives_rendering(text, expected):
    assert rendered(command=text).command == expected
    assert rendered(jobs=[Job(setup=[text])]).jobs == [{"setup": [expected]}]


def test_rendering_leaves_a_shared_job_alone():
    shared = Job(command="x", resources=Resources(cpus="{{ n }}"))
    assert rendered(job=shared).job["resources"] == {"cpus": "4"}
    assert shared["resources"] == {"cpus": "{{ n }}"}


def test_template_error_of_a_first_try_is_raised_at_once():
    with pytest.raises(jinja2.UndefinedError):
        rendered(command="{{ missing }}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"job": {"comand": "x"}}, "unknown field 'comand'. Did you mean 'command'"),
        ({"jobs": [Job(name="twin", command="x"), Job(name="twin", command="y")]}, "'twin'"),
        ({"job": Job(command="x", resources=Resources(memory=16))}, "memory.*unit"),
        ({"job": Job(command="x", resources=Resources(walltime="10:30"))}, "walltime.*10:30"),
        ({"job": Job(command="x", resources=Resources(queue="a\nb"))}, "queue.*newline"),
        ({"jobs": "[{'command': 'x'}]"}, "must be a list"),
        ({"command": "x", "policy": Policy(retry_on=["oom"])}, "'oom' is not a reason"),
        ({"command": "x", "conn_id": "absent"}, "no connection 'absent'"),
    ],
)
def test_bad_input_is_final_and_submits_nothing(execute, slurm, arguments, cause):
    with pytest.raises(InvalidStage, match=cause) as caught:
        execute(**arguments)
    assert isinstance(caught.value, AirflowFailException)
    assert not slurm.faults.calls("sbatch")


def test_partition_that_does_not_exist_is_final_and_the_real_ones_are_named(execute):
    with pytest.raises(StageFailed, match=r"(?s)gpuu.*batch") as caught:
        execute(job=Job(command="true", resources=Resources(queue="gpuu")))
    assert isinstance(caught.value, AirflowFailException)
    assert pickle.loads(pickle.dumps(caught.value)).result.job_statuses[0].reason == "rejected"


@pytest.mark.parametrize(("extra", "cause"), [("key_file", "Check the login and the key"), ("host_key", "host key")])
def test_wrong_key_is_final_under_a_public_name_with_its_traceback(execute, extra, cause):
    with Sshd() as other, pytest.raises(ClusterUnreachable, match=cause) as caught:
        execute({extra: str(getattr(other, extra))}, command="true")
    assert isinstance(caught.value, AirflowFailException)
    text = "".join(traceback.format_exception(caught.value))
    assert "\nairflow_hpc_provider.exceptions.ClusterUnreachable: " in text
    assert "transports" in text


def test_sigterm_before_the_turn_submits_nothing(execute, slurm):
    with pytest.raises(TaskDeferred):
        execute(command="true", before=SlurmOperator.on_kill)
    assert not slurm.faults.calls("sbatch")


def test_error_while_deferring_cancels(execute, slurm):
    def spoil(operator):
        operator.trigger_class = None

    with pytest.raises(TypeError):
        execute(command="sleep 600", before=spoil)
    assert len(slurm.faults.calls("sbatch")) == 1
    assert slurm.live_jobs() == []


def test_trigger_arguments_hold_no_script_and_no_secret(execute, slurm):
    with pytest.raises(TaskDeferred) as caught:
        execute(job=Job(command="echo the-script", env={"TOKEN": "the-secret"}))
    text = json.dumps(caught.value.trigger.serialize())
    assert "SlurmTrigger" in text
    assert not any(word in text for word in ("the-script", "the-secret", str(slurm.sshd.key_file)))
