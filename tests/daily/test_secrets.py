"""Secrets from a hook's stages, on the Local scheduler."""

import json
from pathlib import Path

import pytest
from airflow.sdk.execution_time.context import VariableAccessor

from airflow_hpc_provider import Job
from airflow_hpc_provider._airflow.display.output import OutputReader
from airflow_hpc_provider._airflow.display.stage_view import StageView
from airflow_hpc_provider._airflow.secrets.template_secrets import sources
from airflow_hpc_provider._airflow.secrets.vault import AirflowVault
from airflow_hpc_provider._core.model.observations import LogPiece, LogRequest
from airflow_hpc_provider._core.model.secrets import Mask
from airflow_hpc_provider._core.model.slots import Slots
from airflow_hpc_provider._core.model.submission import Submission
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.clusterx import ClusterxHook
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.hooks.slurm import SlurmHook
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
        svc = {"conn_type": "generic", "host": "db.example.org", "password": password, "extra": {"pin": 987654}}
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


def test_a_refusal_that_quotes_a_secret_is_masked(slurm, make_hook, connect):
    connect("s3cret-queue")
    jobs = [Job(command="true", secrets=SECRETS, resources={"queue": "s3cret-queue"})]
    result = make_hook(SlurmHook, slurm.connection(**QUICK)).run_stage("s", jobs, FAST)
    assert (result.job_statuses[0].reason, "***" in result.error_message) == ("rejected", True)
    assert "s3cret" not in result.model_dump_json()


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
    for references in (untraced, ["var:deleted"], ["template-var:deleted"]):
        assert AirflowVault(renders=False).mask(references).text("anything") is None


def test_a_templates_variable_that_does_not_exist_is_not_one_of_its_secrets(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_API_KEY", "s3cret-key")
    context = {"var": {"value": VariableAccessor(deserialize_json=False)}}

    def render(context):
        return f"{context['var']['value'].api_key} {context['var']['value'].get('optional', 'none')}"

    assert sources(render(context), context, render) == {"template-var:api_key"}


TOKEN = "Zq8,Xv4-Lm2Kp9Rt7Wc3Yb6Nd1Hf5Gj0-Ua4Eo8Is2"


def pieces_in(text, secret=TOKEN, size=3):
    return [secret[at : at + size] for at in range(len(secret) - size + 1) if secret[at : at + size] in text]


def objectives_at(place):
    path, _, offset = place["location"].partition("#")
    return json.loads(Path(path).read_bytes()[int(offset or 0) :][: place["size"]])


@pytest.mark.parametrize("policy", [{}, PACKED], ids=["plain", "packed"])
def test_a_value_that_holds_a_secret_is_given_by_location_and_outlives_cleanup(hook, connect, policy):
    connect(TOKEN)
    commands = {
        "objectives": ("""printf '{"t": "%s"}' "$KEY" > $HPC_OBJECTIVES""", []),
        "env": ("env > env.txt; echo fine > ok.txt", ["*.txt"]),
        "cells": ('printf "a,b\\n%s\\n" "$KEY" > t', {"path": "t", "format": "csv"}),
        "escaped": (r"""printf '"\\u005a%s"' "${KEY#Z}" > $HPC_OBJECTIVES""", []),
        "pin": ("echo [$PIN] > $HPC_OBJECTIVES", []),
        "chance": ("echo [0.1${PIN}2] > $HPC_OBJECTIVES", []),
        "host": ("""printf '"%s"' "$HOST" > $HPC_OBJECTIVES; echo $HOST""", []),
    }
    secrets = SECRETS | {"HOST": "conn:svc.host"}
    jobs = [Job(name=n, command=c, outputs=o, secrets=secrets) for n, (c, o) in commands.items()]

    result = hook.run_stage("s", jobs, FAST | policy | {"cleanup": "on_success"})

    whole, env, cells, escaped, pin, chance, host = result.job_statuses
    assert result.success
    assert pieces_in(result.model_dump_json(), size=5) == []
    assert [objectives_at(each.objectives) for each in (whole, escaped, pin)] == [{"t": TOKEN}, TOKEN, [987654]]
    assert whole.message == "the objectives file holds a secret, and is given by its location"
    assert f"KEY={TOKEN}\n" in Path(env.outputs["env.txt"]["location"]).read_text()
    assert (env.outputs["ok.txt"], set(cells.outputs["t"])) == ("fine\n", {"location", "size"})
    assert (chance.objectives, host.objectives, host.stdout) == ([0.19876542], "db.example.org", "***\n")


def test_no_excerpt_shows_a_piece_of_a_secret(hook, connect):
    connect(TOKEN)
    commands = [
        ("""printf '{"token": "%s" oops}' "$KEY" > $HPC_OBJECTIVES""", []),
        ("""printf '[oops, "%s"]' "$KEY" > t""", {"path": "t", "format": "json"}),
        ("""printf '%070d%s\\n1,2,3\\n' 0 "$KEY" > t""", {"path": "t", "format": "csv"}),
        ("""printf 'a: [%s%090d\\n}' "$KEY" 0 > t""", {"path": "t", "format": "yaml"}),
        ("""printf '!%0495d%s' 0 "$KEY" > $HPC_OBJECTIVES""", []),
        ('touch "$KEY"', "*"),
    ]
    jobs = [Job(command=command, outputs=outputs, secrets=SECRETS) for command, outputs in commands]

    *broken, cut = hook.run_stage(
        "s", [*jobs, Job(command='printf %s%08189d "$KEY" 0', secrets=SECRETS)], FAST
    ).job_statuses

    assert [job.reason for job in broken] == ["bad_output"] * len(jobs)
    assert pieces_in(" ".join(f"{job.message} {list(job.outputs)}" for job in broken)) == []
    assert 'near \'{"token": "***" oops}\'' in broken[0].message
    assert cut.stdout == "***" + "0" * 8189


@pytest.mark.parametrize("step", [1, 2, 3, 7, 50])
def test_a_live_log_hides_a_secret_however_it_is_cut_into_pieces(step):
    log = f"one {TOKEN} two\n{TOKEN}{TOKEN} Zq".encode()
    submission = Submission(token="t", slots=Slots([0]), attempt=1, try_number=1, submitted_at=0)
    reader, mask, shown = OutputReader(StageView("s"), None), Mask([TOKEN]), b""
    for at in range(0, len(log), step):
        piece = LogPiece(log[at : at + step], min(at + step, len(log)))
        shown += reader._masked(mask, LogRequest(submission, 0, "stdout", at, 100), piece).data
    submission.end({0}, "completed")
    shown += reader._masked(mask, LogRequest(submission, 0, "stdout", len(log), 100), None).data
    assert shown == b"one *** two\n****** Zq"


def test_a_secret_that_a_macro_has_fetched_counts_too(connect):
    connect(TOKEN)
    vault = AirflowVault(renders=True)
    vault.value("conn:svc.password")
    mask = vault.mask(["untraced", "conn:svc.host"])
    assert (mask.is_in(f"a {TOKEN}"), mask.is_in("db.example.org")) == (True, False)
