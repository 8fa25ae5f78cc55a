from datetime import timedelta

import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider.exceptions import InvalidStage
from tests.engine.memory import MemoryScheduler

GB = 1024**3


def resources(**fields):
    return job_specs([Job(command="true", resources=Resources(**fields))])[0].resources


@pytest.mark.parametrize(
    ("text", "size"),
    [("16G", 16 * GB), ("16 GB", 16 * GB), ("16gib", 16 * GB), ("1.5GB", 3 * GB // 2), (" 512Mi ", GB // 2)],
)
def test_memory_spellings(text, size):
    assert resources(memory=text).memory == size


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("2h", 7200),
        ("1h30m", 5400),
        ("90 min", 5400),
        ("1.5 hours", 5400),
        ("1:30:00", 5400),
        ("2-00:00:00", 172800),
        (timedelta(days=1, minutes=1), 86460),
        (str(timedelta(days=2)), 172800),
    ],
)
def test_walltime_spellings(value, seconds):
    assert resources(walltime=value).walltime == seconds


def test_numbers_that_jinja_rendered_as_text():
    assert (resources(cpus="8").cpus, resources(account=1234).account) == (8, "1234")
    rules = Declaration([], policy=Policy(retry_max="2", fail_fast="True", timeout_sec="1.5")).rules(MemoryScheduler())
    assert (rules.retry_max, rules.fail_fast, rules.timeout_sec) == (2, True, 1.5)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"comand": "true"}, r"unknown field 'comand'\. Did you mean 'command'"),
        ({"command": "true", "resources": {"cpu": 1}}, "Did you mean 'cpus'"),
        ({"command": "true", "resources": {"memory": 16}}, 'resources.memory: 16 .* "16GB"'),
        ({"command": "true", "resources": {"walltime": "10:30"}}, 'ambiguous.*"10:30:00"'),
        ({"command": "true", "resources": {"walltime": 90}}, "ambiguous"),
        ({"command": "true", "resources": {"walltime": "0m"}}, "more than zero"),
        ({"command": "true", "resources": {"queue": "a\n#SBATCH -N9"}}, "resources.queue: .* newline"),
        ({"command": "true", "resources": {"cpus": 0}}, "resources.cpus"),
        ({"command": "true", "script": "a.sh"}, "found command and script"),
        ({"name": "x"}, "Job 'x' .*exactly one of"),
        ({"command": " "}, "empty"),
        ({"command": "a\0"}, "NUL"),
        ({"command": "true", "env": {"A B": "1"}}, "not a variable name"),
        ({"command": "true", "env": {"HPC_ATTEMPT": "1"}}, "set for every job"),
        ({"command": "true", "env": {"UID": "7"}}, "env.UID.* bash keeps for itself.* MY_UID"),
        ({"command": "true", "args": ["a"]}, "args are for a script .* in the command"),
        ({"function": "m:f", "args": ["a"]}, "args are for a script .* in params"),
        ({"script": "a.sh", "args": "-n 3"}, "args: must be a list"),
        ({"command": "true", "outputs": ["../x"]}, "outside the job's working folder"),
        ({"command": "true", "inputs": [{"text": "x"}]}, "needs a path"),
        ("hostname", "must be a Job or a dict"),
    ],
)
def test_bad_job_is_refused_with_its_cause(job, cause):
    with pytest.raises(InvalidStage, match=cause):
        job_specs([job])


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"retries": 1}, "unknown field 'retries'"),
        ({"retry_on": ["oom"]}, "choose from: exit_code, out_of_memory"),
        ({"min_success_ratio": 80}, "min_success_ratio"),
        ({"max_memory": 64}, "max_memory"),
    ],
)
def test_bad_policy_is_refused_with_its_cause(policy, cause):
    with pytest.raises(InvalidStage, match=cause):
        Declaration([], policy=policy).rules(MemoryScheduler())


def test_an_error_does_not_show_a_secret():
    with pytest.raises(InvalidStage) as caught:
        job_specs([Job(command="true", env={"TOKEN": ["hunter2"]})])
    assert "env.TOKEN" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_defaults_merge_by_key_append_lists_and_yield_to_none():
    connection = {"setup": "a", "env": {"A": 1, "B": 1}, "resources": {"account": "lab", "options": {"qos": "low"}}}
    stage = Job(command="default", setup=["b"], resources=Resources(cpus=2, options={"exclusive": True}))
    jobs = [
        Job(setup=["c"], env={"B": None, "C": True}, resources={"account": None, "options": {"qos": None}}),
        Job(script="run.sh", setup=None),
    ]
    first, second = job_specs(jobs, connection, stage)
    assert (first.command, first.setup) == ("default", ("a", "b", "c"))
    assert {key: value for key, value in first.env.items() if value} == {"A": "1", "C": "True"}
    assert (first.resources.account, first.resources.cpus, first.resources.options) == (None, 2, {"exclusive": True})
    assert (second.command, second.script, second.setup, second.resources.account) == (None, "run.sh", (), "lab")
    assert stage == {"command": "default", "setup": ["b"], "resources": {"cpus": 2, "options": {"exclusive": True}}}
