"""The folders that scripts take for their own are a job's own, packed or not."""

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._core.remote.runner import folders
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.campaigns import TELL
from tests.contract.suite import FAST, endings


@pytest.mark.parametrize(
    ("variables", "folder", "is_its_own"),
    [
        ({"JOB_ID": "90417"}, "90417.1.all.q", True),
        ({"PBS_JOBID": "90417[3].server"}, "pbs.90417[3].server", True),
        ({"SLURM_JOB_ID": "90417"}, "slurm/90417/tmp", True),
        ({"SLURM_JOB_ID": "90417"}, "user904170", False),
        ({"LSB_JOBID": "90417"}, "user", False),
        ({"_CONDOR_SCRATCH_DIR": "{}/dir_5"}, "dir_5/tmp", True),
        ({"_CONDOR_SCRATCH_DIR": "{}/dir_5"}, "user", False),
        ({}, "90417", False),
    ],
)
def test_only_a_folder_that_the_scheduler_made_is_divided(tmp_path, variables, folder, is_its_own):
    (tmp_path / folder).mkdir(parents=True)
    given = {"TMPDIR": str(tmp_path / folder)}

    found = folders.temporary(given | {key: value.format(tmp_path) for key, value in variables.items()})

    assert found.get("TMPDIR") == (given["TMPDIR"] if is_its_own else None)


def test_a_job_whose_objectives_were_removed_does_not_complete_and_the_rest_run(hook, trace):
    removes = 'top=${HPC_OBJECTIVES%/*/*}; [[ ${top##*/} = airflow-hpc-* ]] && rm -r "$top"'
    empties = Job(command=f"{trace.count}; {TELL}; {removes}", params={"x": 0})
    others = [Job(command=f"{trace.count}; {TELL}", params={"x": x}) for x in range(1, 6)]
    moves = Job(command='mv "$HPC_PARAMS" params.json')

    result = hook.run_stage("s", [empties, *others, moves], FAST | {"pack": {"cpus": 1}, "max_allocations": 1})

    assert endings(result) == [("failed", "exit_code")] + [("completed", None)] * 6
    assert "was emptied while the job ran" in result.job_statuses[0].stderr
    assert [job.objectives for job in result.job_statuses[1:6]] == [{"x": x} for x in range(1, 6)]
    assert len(trace.runs()) == 6


def where():
    import os
    import tempfile

    return [os.environ["TMPDIR"], tempfile.gettempdir(), os.environ.get("CACHE")]


def test_warm_calls_have_a_tmpdir_each_unless_they_choose_one(make_hook, slurm, tmp_path):
    # As a site's prolog does.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(
        f'#!/bin/sh\ncase "$*" in *"-m runner"*) export TMPDIR={tmp_path}/$SLURM_JOB_ID; mkdir "$TMPDIR" ;; esac\n'
        'exec /usr/bin/python3 "$@"\n'
    )
    (tmp_path / "bin/python3").chmod(0o755)
    site = {"work_dir": str(tmp_path / "work"), "login_setup": f"PATH={tmp_path}/bin:$PATH"}
    hook = make_hook(SlurmHook, slurm.connection(**QUICK | site))
    # As a library does that the warm process imports.
    (tmp_path / "bin/sitecustomize.py").write_text("import tempfile; tempfile.gettempdir()")
    kinds = [{"env": {"PYTHONPATH": f"{tmp_path}/bin"}}, {"setup": "export CACHE=$TMPDIR"}]
    kinds.append({"env": {"TMPDIR": str(tmp_path)}})
    jobs = [Job(function=where, **kind) for kind in kinds for _ in range(3)]

    result = hook.run_stage("s", jobs, FAST | {"pack": {"cpus": 2}, "max_allocations": 1})

    assert result.success, result.error_message
    given, used, caches = zip(*(job.objectives for job in result.job_statuses), strict=True)
    assert (len(set(given[:6])), used) == (6, given)
    assert (caches[3:6], given[6:]) == (given[3:6], (str(tmp_path),) * 3)


def stays():
    import os

    return os.path.samefile(os.environ.get("START", os.environ["SLURM_SUBMIT_DIR"]), ".")  # noqa: PTH121


@pytest.mark.parametrize("policy", [{}, {"pack": {"cpus": 2}}])
def test_every_kind_of_job_was_submitted_from_its_own_folder(make_hook, slurm, tmp_path, policy):
    text = '[ "$SLURM_SUBMIT_DIR" -ef . ] && echo true >"$HPC_OBJECTIVES"'
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{text}\n")
    jobs = [Job(script=str(tmp_path / "job.sh")), Job(command=text, scratch=True)]
    jobs += [Job(command=text, working_dir=str(tmp_path / "mine"))]
    jobs += [Job(function=stays), Job(function=stays, setup="export START=$SLURM_SUBMIT_DIR")] * 3

    result = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage("s", jobs, FAST | policy)

    assert [job.objectives for job in result.job_statuses] == [True] * 9, result.error_message


@pytest.mark.parametrize("policy", [{}, {"pack": {"cpus": 3}}])
def test_what_a_job_writes_beside_its_objectives_or_its_script_is_its_own(hook, policy):
    command = """
        draft=$(dirname "$HPC_OBJECTIVES")/draft; cd "$(dirname "$0")"
        cat "$HPC_PARAMS" >>"$draft"; cat "$draft" >>copy; sleep 0.2; mv copy "$HPC_OBJECTIVES"
    """

    result = hook.run_stage("s", [Job(command=command, params={"x": x}) for x in range(12)], FAST | policy)

    assert [job.objectives for job in result.job_statuses] == [{"x": x} for x in range(12)], result.error_message
