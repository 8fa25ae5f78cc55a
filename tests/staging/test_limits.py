"""What is past a limit is refused, or goes by location, and what a job writes fails at most that job."""

import functools
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider._core.staging.budget import MIB
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.operators.local import LocalOperator
from tests.conftest import QUICK

DEEP = functools.reduce(lambda inner, _: {"a": inner}, range(2000), 1)


@pytest.fixture
def hook_with(make_hook, tmp_path):
    def make(**extras):
        return make_hook(LocalHook, {"conn_type": "local", "extra": {"work_dir": f"{tmp_path}/w", **QUICK, **extras}})

    return make


@pytest.mark.parametrize(
    ("fields", "jobs", "message"),
    [
        (lambda: {"params": {"a": "x" * 50 * MIB}}, 1, "params is larger than 4 MB"),
        (lambda: {"params": {"a": [0] * 25 * MIB}}, 1, "params: is larger than 4 MB"),
        (lambda: {"params": {"a": "x" * 3 * MIB}}, 1000, "params are larger than 256 MB in all"),
        (lambda: {"params": DEEP}, 1, "params: is nested deeper than 64 levels"),
        (lambda: {"resources": {"options": DEEP}}, 1, "options: is nested deeper than 64 levels"),
        (lambda: {"env": {"A": "1", "BIG": "é" * 66_000}}, 1, "most of all BIG: the limits are 128 kB a variable"),
        (lambda: {"env": {f"V{n}": "x" * 100_000 for n in range(11)}}, 1, "and 1 MB in all"),
        (lambda: {"outputs": {"path": "a", "encoding": "base64"}}, 1, "'base64' is not an encoding"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_anything_is_sent(hook_with, tmp_path, fields, jobs, message):
    with pytest.raises(InvalidStage, match=message):
        hook_with().run_stage("refused", [{"command": "true", **fields()}] * jobs)
    assert not (tmp_path / "w").exists()


def test_deep_params_are_refused_when_the_dag_is_parsed():
    with DAG("deep"), pytest.raises(InvalidStage, match="nested deeper than 64 levels"):
        LocalOperator(task_id="deep", jobs=[{"command": "true", "params": DEEP}])


def test_a_connection_cannot_name_an_encoding_that_no_log_is_in(hook_with):
    with pytest.raises(InvalidStage, match="set it on the outputs"):
        hook_with(encoding="UTF16").run_stage("refused", [{"command": "true"}])


def test_what_a_job_writes_fails_at_most_that_job(hook_with, tmp_path):
    def job(command, path="out", **spec):
        return {"command": command, "outputs": {"path": path, **spec}}

    long = "铁" * 199
    jobs = [
        job("echo 'a: !!bool maybe' > out", format="yaml"),
        job("touch __var", "*"),
        job("seq -f %0240g 15000 | xargs touch", "*"),
        {"command": "{ echo [; printf '1e15,%.0s' {1..100000}; echo 1]; } > $HPC_OBJECTIVES"},
        job("{ printf 'x%019999d\\n' 0; seq 100; } > out", format="csv"),
        job(r"printf '\x83e\x83X\x83g' > out", encoding="shift_jis"),
        {"name": "unnamed", "command": r"""printf '{"el":"\xcc\xfa"}' > $HPC_OBJECTIVES"""},
        job("""printf %s "$(printf '\\xff%.0s' {1..99})" | xargs touch""", "*", download_to=tmp_path),
        *({"name": long + end, **job(f"echo {end} > out", download_to=tmp_path)} for end in "ab"),
        {"command": 'echo ${#V}; wc -c <"$HPC_PARAMS"', "env": {"V": "x" * 131_069}, "params": {"a": "x" * MIB}},
    ]

    *bad, wide, named, unnamed, odd, first, second, large = hook_with().run_stage("odd", jobs).job_statuses

    assert [each.reason for each in bad] == ["bad_output"] * 4
    for each, words in zip(bad, ["no bool", "XCom keeps", "too many output files", "once it is parsed"], strict=True):
        assert words in each.message
    assert (wide.status, wide.outputs) == ("completed", {"out": {"location": f"{wide.work_dir}/out", "size": 20293}})
    assert named.outputs == {"out": "テスト"}
    assert (unnamed.reason, unnamed.objectives) == ("bad_output", None)
    assert "set encoding" in unnamed.message
    downloads = [file["location"] for each in (odd, first, second) for file in each.outputs.values()]
    assert [Path(each).read_text() for each in downloads] == ["", "a\n", "b\n"]
    assert large.stdout.split() == ["131069", str(MIB + 10)]


def test_a_stages_parsed_values_keep_to_its_limit_and_the_largest_give_way(hook_with):
    command = "for n in {101..180}; do { printf 'x%01999d\\n' 0; seq $((n > 110 ? 120 : 100)); } > $n; done"
    (job,) = (
        hook_with().run_stage("wide", [{"command": command, "outputs": {"path": "*", "format": "csv"}}]).job_statuses
    )

    inline = {name: rows for name, rows in job.outputs.items() if isinstance(rows, list)}
    assert 15.7 * MIB < 2008 * sum(map(len, inline.values())) <= 16 * MIB
    assert (len(job.outputs), sum(len(rows) == 100 for rows in inline.values())) == (80, 10)
