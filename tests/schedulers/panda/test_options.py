"""What a stage asks for reaches the grid, and what cannot is refused first."""

import importlib
import os
import re
import sys
from fractions import Fraction

import numpy
import pytest

from airflow_hpc_provider import Job, Policy, Resources
from airflow_hpc_provider._core.model.specs import JobSpec
from airflow_hpc_provider._core.schedulers.panda.pickling import with_pickled_params
from airflow_hpc_provider.exceptions import InvalidStage
from tests.contract.suite import FAST, endings, finish, objective


def test_resources_and_options_reach_each_task(connect, grid):
    grid.hold()
    options = {
        "site": "S1",
        "task_type": "AID2E",
        "processing_type": "scan",
        "priority": 700,
        "enable_separate_log": False,
        "cloud": "EU",
    }
    large = Resources(cpus=4, memory="6000MB", walltime="61m", queue="BIG", image="/cvmfs/eic:1", options=options)
    hook = connect(name="user.alice.drich", cloud="US", queue="SMALL", working_group="EIC", task_vo="eic")
    hook.submit_stage("my stage", [Job(name="a b;", command="true"), Job(command="true", resources=large)])

    (request,) = grid.requests()
    assert re.fullmatch(r"user\.alice\.drich\.my-stage\.[0-9a-f]{16}", request["name"])
    assert request["max_walltime"] == 30 * 24 * 3600
    plain, asked = grid.works()
    assert re.fullmatch(r"user\.alice\.drich\.my-stage\.a-b_0\.hpc-[0-9a-f]{16}-1", plain["name"])
    assert plain["job_key"] == plain["name"]
    shared = {"vo": "eic", "workingGroup": "EIC", "maxAttempt": 1, "maxFailure": 1, "userName": "alice"}
    expected = shared | {"site": "SMALL", "cloud": "US", "coreCount": 1, "ramCount": 4000, "maxWalltime": 168}
    assert expected.items() <= plain["task_parameters"].items()
    expected = shared | {"site": "BIG", "cloud": "EU", "PandaSite": "S1", "coreCount": 4, "ramCount": 1500}
    expected |= {"maxWalltime": 2, "taskType": "AID2E", "processingType": "scan", "taskPriority": 700}
    assert (expected | {"container_name": "/cvmfs/eic:1"}).items() <= asked["task_parameters"].items()
    assert plain["task_parameters"]["log"]["dataset"] == f"{plain['name']}.{request['request_id']}.log/"
    assert asked["task_parameters"]["log"]["dataset"] == f"{request['name']}.{request['request_id']}.log/"


def test_init_env_runs_in_the_sources_and_post_script_runs_once(hook, grid, trace, tmp_path):
    source = tmp_path / "src"
    (source / "docs").mkdir(parents=True)
    (source / "setup.sh").write_text("export BEAM='x;y  z'\n")
    (source / "model.py").write_text(
        "import os\ndef look():\n"
        "    return [os.environ['BEAM'], os.listdir('.'), sorted(os.listdir(os.path.dirname(__file__)))]\n"
    )
    for name in ("docs/guide.txt", "run.log", "work", "workflow.txt"):
        (source / name).write_text("never sent" if name != "workflow.txt" else "")
    options = {
        "init_env": "source setup.sh",
        "post_script": f"echo post >> {trace.here}/posts; exit 9",
        "exclude_source_files": ["doc*", r".*\.log", "work"],
    }
    jobs = [
        Job(function="model:look", source_dir=source, resources={"options": options}),
        Job(command=trace.count, resources={"options": {"init_env": ["true", "source absent.sh"]}}),
    ]
    good, bad = hook.run_stage("s", jobs, FAST).job_statuses
    assert (good.status, good.objectives) == ("completed", ["x;y  z", [], ["model.py", "setup.sh", "workflow.txt"]])
    assert trace.lines("posts") == ["post"]
    assert b"never sent" not in grid.sandbox(grid.works()[0]).values()
    assert bad.reason == "exit_code"
    assert "absent.sh" in bad.stderr
    assert trace.runs() == []


def test_source_dir_parent_level_ships_the_folder_above_the_function(hook, tmp_path, monkeypatch):
    package = tmp_path / "project/detector_study"
    package.mkdir(parents=True)
    (package / "constants.py").write_text("GAIN = 3\n")
    (package / "model.py").write_text("from detector_study.constants import GAIN\ndef gain(x):\n    return GAIN * x\n")
    monkeypatch.syspath_prepend(package.parent)
    function = importlib.import_module("detector_study.model").gain
    job = Job(function=function, params={"x": 2}, resources={"options": {"source_dir_parent_level": 1}})
    assert hook.run_stage("s", [job], FAST).job_statuses[0].objectives == 6


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"resources": {"options": {"max_walltime": 5}}}, "resources.walltime"),
        ({"resources": {"options": {"clod": "US"}}}, "Did you mean 'cloud'"),
        ({"resources": {"options": {"name": "group.x"}}}, "must be user."),
        ({"resources": {"options": {"exclude_source_files": ["*.log"]}}}, "not a regular expression"),
        ({"resources": {"options": {"exclude_source_files": [".*"]}}}, "sandbox would be empty"),
        ({"resources": {"account": "a"}}, "resources.account"),
        ({"function": "__main__:f"}, "importable module"),
        ({"function": None, "remote_script": "run.sh"}, "Use script"),
    ],
)
def test_bad_jobs_are_refused_before_any_call(hook, grid, tmp_path, fields, expected):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/m.py").touch()
    with pytest.raises(InvalidStage, match=expected):
        hook.run_stage("s", [Job(function="m:f", source_dir=tmp_path / "src") | fields])
    assert not grid.calls()


def test_empty_and_oversized_sandboxes_are_refused_before_any_call(hook, grid, tmp_path):
    source = tmp_path / "src"
    source.mkdir()
    job = Job(function="m:f", source_dir=source)
    with pytest.raises(InvalidStage, match="not a folder with files"):
        hook.run_stage("s", [job])
    (source / "field.map").write_bytes(os.urandom(11 * 1024**2))
    with pytest.raises(InvalidStage, match=r"over PanDA's limit.*field\.map"):
        hook.run_stage("s", [job])
    assert not grid.calls()


def test_params_too_long_for_a_command_line_arrive(hook):
    text = os.urandom(100_000).hex()
    job = Job(command='wc -c < "$HPC_PARAMS" > "$HPC_OBJECTIVES"', params={"text": text})
    assert hook.run_stage("s", [job], FAST).job_statuses[0].objectives > len(text)


def test_commands_can_run_locally_beside_grid_functions(connect, grid, trace, tmp_path):
    hook = connect(command_jobs="local", work_dir=str(tmp_path / "work"), cpus=4)
    resources = {"queue": "Q", "options": {"cloud": "US"}}
    jobs = [
        Job(command="echo 1 > out.txt", outputs="out.txt", resources=resources),
        Job(function=objective, params={"x": 9}, resources=resources),
        Job(command='[ "$HPC_ATTEMPT" = 2 ]', resources=resources),
        Job(name="stuck", command=trace.linger, resources=resources),
    ]
    stage_id = hook.submit_stage("s", jobs, Policy(FAST, retry_max=1))
    grid.wait(trace.runs)
    assert hook.cancel_job(stage_id, "stuck")
    result = finish(hook, stage_id)
    assert endings(result) == [("completed", None)] * 3 + [("cancelled", "cancelled")]
    assert result.artifacts == {"job_0/out.txt": "1\n"}
    assert result.job_statuses[0].work_dir.startswith(str(tmp_path / "work"))
    assert result.job_statuses[1].objectives["y"] == 3
    (work,) = grid.works()
    assert b"out.txt" not in b"".join(grid.sandbox(work).values())
    grid.wait(lambda: not trace.survivors())


def test_an_init_env_that_ends_in_the_jobs_command_wraps_it(hook, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/m.py").write_text("import os\ndef look():\n    return os.environ['INSIDE']\n")
    # As a container does, it drops the environment.
    (tmp_path / "src/enter").write_text('#!/bin/sh\nimage=$1; shift\nexec env -i PATH="$PATH" INSIDE="$image" "$@"\n')
    (tmp_path / "src/enter").chmod(0o755)
    for number in range(10):
        (tmp_path / f"src/more{number}.py").touch()
    jobs = [
        Job(function="m:look", source_dir=tmp_path / "src", resources={"options": {"init_env": text}})
        for text in ('image=eic; ./enter $image "$@"', './absent "$@"')
    ]
    good, bad = hook.run_stage("s", jobs, FAST).job_statuses
    assert (good.status, good.objectives, bad.reason) == ("completed", "eic", "node_failure")
    assert re.search("init_env exited with code 127.*absent", bad.message)


def test_pickled_params_arrive_as_objects_and_results_come_back_as_data(connect):
    def describe(grid, share, raw):
        return [type(grid).__name__, grid.T, share * 2, raw.decode()]

    params = {"grid": numpy.arange(4).reshape(2, 2), "share": Fraction(1, 4), "raw": b"bytes"}
    job = Job(function=describe, params=params, python=sys.executable)
    (status,) = connect(pickle_params=True).run_stage("s", [job], FAST).job_statuses
    assert status.objectives == ["ndarray", [[0, 2], [1, 3]], 0.5, "bytes"]


@pytest.mark.parametrize("value", [lambda: 1, type("Design", (), {"__module__": "unusual_prefix_1_dag"})()])
def test_a_param_that_no_node_could_unpickle_is_refused(value):
    with pytest.raises(InvalidStage, match="'x' of job 'j' cannot be pickled"):
        with_pickled_params(JobSpec(name="j", function="m:f", params={"x": value}))
