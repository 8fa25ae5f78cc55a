"""Every Python example of the manual is run. Those that need nothing of the reader's also run their jobs."""

import json
import re

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider._core.engine.try_setup import Declaration
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider._provider import get_provider_info
from airflow_hpc_provider.operators.base import BaseHpcOperator
from tests.compatibility.surface import DECLARED, JobStatus, StageExecutionResult, StageStatus, outcomes
from tests.docs.blocks import PAGES, ROOT, blocks
from tests.engine.memory import MemoryScheduler

EXAMPLES = {f"{page.relative_to(ROOT)}-{at}": text for page in PAGES for at, text in enumerate(blocks(page))}
del EXAMPLES["docs/adding-a-scheduler.md-0"]  # It has test_worked_dialect.py to itself.
WHOLE_DAGS = ["README.md-0", "docs/reference.md-0", "docs/functions.md-0", "docs/schedulers/local.md-0"]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in WHOLE_DAGS])
def test_example_runs_and_declares_valid_jobs(name, slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(slurm.connection()))
    monkeypatch.setenv("AIRFLOW_CONN_TRIAL", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    dags, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
    with DAG("around"):
        exec(compile(EXAMPLES[name], name, "exec"), {})
    made = [task for dag in dags for task in dag.tasks if isinstance(task, BaseHpcOperator)]
    assert bool(made) == ("Operator(" in EXAMPLES[name])
    for operator in made:
        jobs, _ = operator._declared_jobs()
        assert len(job_specs(jobs, operator.job_defaults)) == len(jobs)
        Declaration(jobs, policy=operator.policy).rules(MemoryScheduler())


def test_whole_dags_run_under_airflow(airflow, slurm, tmp_path):
    airflow.add_connection("cluster", slurm.connection())
    runs = {}
    for name in WHOLE_DAGS:
        dag_id = re.search(r'DAG\("(\w+)"', EXAMPLES[name])[1]
        airflow.write_dag(f"manual_{dag_id}.py", EXAMPLES[name])
        runs[dag_id] = airflow.trigger(dag_id)
    for run in runs.values():
        assert airflow.wait_for_run(run) == "success", airflow.failures(run)
    assert airflow.xcom(runs["campaign"], "best") == "x3"
    assert airflow.xcom(runs["functions"], "best") == "rate_0.01"
    assert airflow.xcom(runs["templates"], "run", map_index=1)["job_statuses"][0]["stdout"] == "cold 42\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_names_every_field_and_reason():
    text = (ROOT / "docs/reference.md").read_text()
    models = (*DECLARED.values(), JobStatus, StageExecutionResult, StageStatus)
    names = [*(field for model in models for field in model.model_fields), *outcomes.REASONS]
    assert [name for name in names if not re.search(f'[`"]{name}[`"]', text)] == []


@pytest.mark.parametrize("entry", get_provider_info()["connection-types"], ids=lambda entry: entry["connection-type"])
def test_manual_names_every_connection_field(entry):
    pages = ("connections.md", f"schedulers/{entry['connection-type']}.md")
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert [field for field in entry["conn-fields"] if f"`{field}`" not in text] == []
