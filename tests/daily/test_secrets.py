"""Secrets from a hook's stages, on the Local scheduler."""

import json
from pathlib import Path

import pytest

from airflow_hpc_provider import Job
from airflow_hpc_provider._airflow.template_secrets import sources
from airflow_hpc_provider._airflow.vault import AirflowVault
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.hooks.local import LocalHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.rigs.sites import site_of
from tests.rigs.waiting import wait_for

VALUE = "s3cret it's $(id) é\n  s3cret line two\n"
SECRETS = {"KEY": "conn:svc.password", "PIN": "conn:svc.extra.pin"}
PACKED = {"pack": {"cpus": 2}}


@pytest.fixture
def connect(monkeypatch):
    def connect(password):
        svc = {"conn_type": "generic", "password": password, "extra": {"pin": 987654}}
        monkeypatch.setenv("AIRFLOW_CONN_SVC", json.dumps(svc))

    connect(VALUE)
    return connect


@pytest.fixture
def hook(make_hook, tmp_path, connect):
    return make_hook(
        LocalHook, {"conn_type": "local", "extra": {**QUICK, "work_dir": str(tmp_path / "work"), "cpus": 4}}
    )


def holders(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize("policy", [{}, PACKED], ids=["plain", "packed"])
def test_a_value_is_only_in_a_private_file_until_a_cancel(hook, tmp_path, trace, policy):
    stage = hook.submit_stage("s", [Job(command=trace.linger, secrets=SECRETS)], FAST | policy)
    try:
        wait_for(trace.runs)
        (file,) = holders(tmp_path)
        assert (file.parent.name, file.stat().st_mode & 0o777) == ("secrets", 0o600)
    finally:
        assert hook.cancel_stage(stage)
    assert holders(tmp_path) == []


@pytest.mark.parametrize("policy", [{}, PACKED], ids=["plain", "packed"])
def test_each_attempt_gets_the_present_value_and_its_tails_are_masked(hook, tmp_path, connect, trace, policy):
    keep = f'printf %s "$KEY" > {trace.here}/$HPC_ATTEMPT'
    command = f'{keep}; {trace.wait}; [ $HPC_ATTEMPT = 2 ]; set -x; echo "$KEY" "$PIN"'
    jobs = [Job(command=command, secrets=SECRETS), Job(command='echo "${KEY:-none}"')]
    connect("the old one")
    stage = hook.submit_stage("s", jobs, FAST | policy | {"retry_max": 1})
    connect(VALUE)
    trace.go()

    job, other = finish(hook, stage).job_statuses

    assert [(trace.folder / attempt).read_text() for attempt in "12"] == ["the old one", VALUE]
    assert (job.status, job.stdout, other.stdout) == ("completed", "*** ***\n", "none\n")
    assert job.stderr.startswith("+")
    assert ("s3cret" in job.stderr, holders(tmp_path / "ledgers")) == (False, [])
    assert list(tmp_path.glob("work/*/secrets/*")) == []


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"secrets": {"KEY": "s3cret itself"}}, "must say where the secret is"),
        ({"secrets": {"KEY": "conn:absent.password"}}, "'conn:absent.password' cannot be read"),
        ({"secrets": {"KEY": "conn:svc.login"}}, "is not set"),
        ({"secrets": SECRETS, "env": {"KEY": "x"}}, "both env and secrets"),
        ({"secrets": {f"K{n}": f"var:v{n}" for n in range(101)}}, "may use 100 different"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_submitted(hook, tmp_path, fields, said):
    with pytest.raises(InvalidStage, match=said) as refusal:
        hook.submit_job(Job(command="true", **fields))
    assert "s3cret" not in str(refusal.value)
    assert list(tmp_path.glob("work/*/tokens/*")) == []


@pytest.mark.parametrize("scheduler", ["slurm", "clusterx"])
def test_a_script_and_a_command_get_their_values_on_a_cluster(scheduler, request, make_hook, connect, tmp_path):
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/sh\n#SBATCH --export=NONE\necho "$PIN" | wc -c\n')
    with site_of(scheduler, request) as (site, _):
        jobs = [Job(script=script, secrets=SECRETS), Job(command='echo "$PIN" | wc -c', secrets=SECRETS)]
        result = make_hook(site.hook_class, site.connection(**QUICK)).run_stage("s", jobs, FAST)

        assert [job.stdout for job in result.job_statuses] == ["7\n"] * 2
        assert holders(Path(result.job_statuses[0].work_dir).parents[2]) == []


def test_secrets_are_refused_without_a_shared_folder(make_hook):
    with pytest.raises(InvalidStage, match="share no folder"):
        make_hook(ClusterxHook, {"conn_type": "clusterx"}).submit_job(Job(command="true", secrets=SECRETS))


def test_no_cut_through_a_value_shows_more_than_three_of_its_characters():
    value, mask = "ABCDEFGHIJKL", Mask(["ABCDEFGHIJKL"])
    text = f"one {value} two".encode()
    for cut in range(len(text)):
        shown = (mask.data(text[:cut], None) + mask.data(text[cut:], None)).decode()
        assert sum(letter in shown for letter in value) <= 3, shown
        assert (shown[:4], shown[-4:]) == ("one ", " two")


def test_a_trigger_that_cannot_find_a_secret_shows_nothing(connect):
    def macro(_):
        return AirflowVault(renders=True).value("conn:svc.password")

    untraced = sorted(sources(macro({}), {}, macro))

    assert AirflowVault(renders=True).mask(untraced).text(f"a {VALUE}") == "a ***"
    for references in (untraced, ["var:deleted"]):
        assert AirflowVault(renders=False).mask(references).text("anything") is None
