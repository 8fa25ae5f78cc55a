"""`.batch()`, and pickled values between tasks, under a real Airflow."""

import sys

import pytest
from airflow.sdk import DAG, task

from airflow_hpc_provider._airflow.compat.masking import mask_secret
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider.decorators.batches import call_text
from airflow_hpc_provider.exceptions import InvalidStage
from tests.conftest import QUICK

SOURCE = """
import dataclasses
import os

from airflow.sdk import DAG, task

from airflow_hpc_provider import Job, Policy
from airflow_hpc_provider.operators.slurm import SlurmOperator


@dataclasses.dataclass
class Model:
    depth: int


def stamped(run_id, ds=None):
    return [run_id, ds]


with DAG("batch"):
    slurm = task.slurm(conn_id="batch", deferrable=False, policy=Policy(poll_interval=1))
    pickled = task.slurm(conn_id="batch", deferrable=False, serializer="pickle", policy=Policy(cleanup="on_success"))

    @pickled
    def prepare() -> dict:
        return {"table": {1: 10}, "unit": b"m"}

    @pickled
    def starts():
        return [Model(1), Model(2)]

    @pickled
    def fit(table, start, more):
        return Model(table[1] * start.depth + more)

    @slurm
    def depths(models):
        return [each.depth for each in models]

    @task
    def what(models):
        return [[each["serializer"], each["type"]] for each in models]

    models = fit.partial(table=prepare()["table"]).batch(start=starts(), more=range(2))
    depths(models)
    what(models)

    @slurm
    def flaky(n, word, run_id):
        with open(os.path.join(FOLDER, "runs"), "a") as file:
            file.write(f"{n} ")
        if n == 7 and not os.path.exists(os.path.join(FOLDER, "failed")):
            open(os.path.join(FOLDER, "failed"), "w").close()
            raise ValueError("once")
        return [n, word] if n else run_id

    packed = Policy(pack={"cpus": 2})
    rows = [{"n": n, "word": "{{ dag.dag_id }}"} for n in range(200)]
    flaky.override(retries=1, deferrable=True, policy=packed).batch_kwargs(rows)
    depths.override(task_id="none").batch(models=[])
    SlurmOperator(task_id="plain", conn_id="batch", deferrable=False, job=Job(function=stamped))
"""


@pytest.mark.timeout(900)
def test_a_batch_gives_its_values_in_order_and_objects_pass_between_tasks(airflow, slurm, tmp_path):
    airflow.add_connection("batch", slurm.connection(**QUICK, job_defaults={"python": sys.executable}))
    airflow.write_dag("batch.py", f"FOLDER = {str(tmp_path)!r}\n{SOURCE}")
    run = airflow.trigger("batch")
    assert airflow.wait_for_run(run, timeout=600) == "success", airflow.failures(run)

    assert airflow.xcom(run, "depths") == [10, 11, 20, 21]
    assert airflow.xcom(run, "what") == [["pickle", "Model"]] * 4
    assert airflow.xcom(run, "none") == []
    assert airflow.xcom(run, "plain", "objectives") == [run.run_id, None]
    assert airflow.xcom(run, "flaky") == [run.run_id, *([n, "batch"] for n in range(1, 200))]
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == sorted([*range(200), 7])
    assert "item_7 is flaky(n=7, word='batch')" in airflow.log(run, "flaky", try_number=1)


def calls(batched):
    jobs, single = batched.operator._declared_jobs()
    assert not single
    return [(job.name, job.params) for job in job_specs(jobs)]


def test_the_product_and_order_are_those_of_expand():
    with DAG("order"):

        @task.local
        def f(a, b=None, c=0):
            pass

        assert calls(f.batch(a=[5])) == [("item_0", {"a": 5})]
        assert calls(f.partial(c=1).batch(b={"k": 2}, a=["x", "y"])) == [
            (f"item_{at}", {"a": a, "b": ("k", 2), "c": 1}) for at, a in enumerate("xy")
        ]
        many = calls(f.batch(a=range(200), b=range(100)))
        assert many == [(f"item_{n}", {"a": n // 100, "b": n % 100}) for n in range(20_000)]


def test_a_failed_items_arguments_are_masked_before_they_are_cut():
    mask_secret(secret := "open-se'sa\\me-" * 4)
    text = call_text("f", {"a": secret, "b": ["x" * 70 + secret], "password": 1, "c": b"z" * 99})
    assert text == f"f(a='***', b=['{'x' * 70}***'], password=***, c=<bytes>)"


def test_mistakes_are_refused_with_their_cause():
    with DAG("mistakes"):

        @task.local
        def f(a, b=0):
            pass

        for mistake, said in (
            (f.batch, "needs a list"),
            (lambda: f.batch(a="abc"), "was given a str"),
            (lambda: f.batch(a={1, 2}), "was given a set"),
            (lambda: f.batch(a=[1], z=[1]), "unexpected keyword argument 'z'"),
            (lambda: f.batch(b=[1]), "missing a required argument: 'a'"),
            (lambda: f.partial(a=1).batch(a=[1]), "both to partial"),
        ):
            with pytest.raises(TypeError, match=said):
                mistake()
        for batched, said in (
            (f.batch_kwargs([{"a": 1}, 2]), "item 1 is a int"),
            (f.batch_kwargs([{"a": 1}, {"b": 1}]), "for item 1, needs a"),
            (f.batch(a=range(10**5), b=range(10**5)), "holds at most 1,000,000 jobs"),
        ):
            with pytest.raises(InvalidStage, match=said):
                calls(batched)
