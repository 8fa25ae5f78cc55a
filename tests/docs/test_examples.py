"""Every Python example of the manual is run, and so are its jobs unless they need another scheduler or days."""

import json
import re
import shlex
import shutil
import textwrap

import pytest
from airflow.sdk import DAG

from airflow_hpc_provider._core.engine.steps.try_setup import Declaration
from airflow_hpc_provider._core.model.defaults import job_specs
from airflow_hpc_provider.operators.base import BaseHpcOperator
from tests.docs.blocks import PAGES, ROOT, blocks
from tests.engine.memory import MemoryScheduler

EXAMPLES = {f"{page.relative_to(ROOT)}-{at}": text for page in PAGES for at, text in enumerate(blocks(page))}
FIRST_DAG = EXAMPLES["docs/getting-started.md-0"]
# Later pages assume these, as that one says.
IMPORTS = FIRST_DAG.partition("with DAG")[0]
WHOLE_DAGS = ["README.md-0", "docs/getting-started.md-0", "docs/schedulers/local.md-0"]
HOW_TO = [
    *(f"docs/{page}.md-0" for page in ("scripts", "functions", "files", "secrets", "packing", "retries", "reference")),
    *(f"docs/campaigns.md-{at}" for at in range(4)),
    *(name for name, text in EXAMPLES.items() if "output_files(" in text or ".batch(" in text),
]
# What the examples take the reader to have, beside the DAG and at home on the cluster.
BESIDE = {"relax.sbatch": '#!/bin/bash\n#SBATCH --time=1\necho "$@"', "data.csv": "x,y\n1,2\n3,4\n"}
AT_HOME = {
    "cases/a/run.sh": '#!/bin/bash\nbasename "$PWD"',
    "simulate": '#!/bin/bash\n[ "$HPC_SLICE" = 2 ] || exit 85',
    "fetch": '#!/bin/bash\necho "$TOKEN ${#LICENCE}"',
}


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in WHOLE_DAGS + HOW_TO])
def test_example_runs_and_declares_valid_jobs(name, slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(slurm.connection()))
    monkeypatch.setenv("AIRFLOW_CONN_TRIAL", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    dags, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
    with DAG("around"):
        exec(compile(IMPORTS + EXAMPLES[name], name, "exec"), {})
    made = [task for dag in dags for task in dag.tasks if isinstance(task, BaseHpcOperator)]
    assert bool(made) == ("Operator(" in EXAMPLES[name])
    for operator in made:
        jobs, _ = operator._declared_jobs()
        assert len(job_specs(jobs, operator.job_defaults)) == len(jobs)
        Declaration(jobs, policy=operator.policy).rules(MemoryScheduler())


def test_whole_dags_run_under_airflow(airflow, slurm):
    airflow.add_connection("cluster", slurm.connection())
    runs = {}
    for name in WHOLE_DAGS:
        dag_id = re.search(r'DAG\("(\w+)"', EXAMPLES[name])[1]
        airflow.write_dag(f"manual_{dag_id}.py", EXAMPLES[name])
        runs[dag_id] = airflow.trigger(dag_id)
    for run in runs.values():
        assert airflow.wait_for_run(run) == "success", airflow.failures(run)
    assert airflow.xcom(runs["campaign"], "best") == "x3"

    # A busy machine's trigger may never see the job run.
    submitted, _, output, _ = blocks("docs/getting-started.md", "text")[1].splitlines()
    log = without_numbers(airflow.log(runs["first"], "hello"))
    assert without_numbers(submitted) in log
    assert without_numbers(output) in log


def test_how_to_examples_run_under_airflow(airflow, slurm, request):
    for folder, files in ((airflow.dags_folder, BESIDE), (slurm.sshd.home, AT_HOME)):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
    request.addfinalizer(lambda: shutil.rmtree(slurm.sshd.home / "cases"))
    airflow.add_connection("cluster", slurm.connection())
    airflow.add_connection("archive", {"conn_type": "generic", "password": "open-sesame"})
    airflow.api("POST", "/variables", {"key": "licence", "value": "twelve-chars"})
    body = textwrap.indent("\n".join(EXAMPLES[name] for name in HOW_TO), "    ")
    airflow.write_dag("manual_how_to.py", f'{IMPORTS}with DAG("how_to"):\n{body}')
    run = airflow.trigger("how_to")
    assert airflow.wait_for_run(run) == "success", airflow.failures(run)

    def of_jobs(task, field="stdout", **which):
        return [job[field] for job in airflow.xcom(run, task, **which)["job_statuses"]]

    assert of_jobs("scripts") == ["--steps 500\n", "a\n"]
    assert of_jobs("rates", "objectives") == [1, 0]
    assert of_jobs("top", "outputs") == [{"top.csv": [{"x": "1", "y": "2"}]}]
    assert (of_jobs("call"), of_jobs("index")) == (["a\nb\n"], ["b\n"])
    assert airflow.xcom(run, "scaled") == [0, 7, 14]
    assert of_jobs("fetch") == ["*** 12\n"]
    assert of_jobs("packed") == [f"{x}\n" for x in range(200)]
    assert of_jobs("templates", map_index=1) == ["cold 42 how_to\n"]
    assert of_jobs("search", "objectives")[5] == 0
    assert of_jobs("chain") == ["", "5\n", "done\n"]
    assert of_jobs("long", "attempts") == [2]


def test_commands_are_ones_that_airflow_takes():
    from airflow.cli.cli_parser import get_parser

    shell = "".join(text for page in PAGES for language in ("sh", "bash") for text in blocks(page, language))
    commands = re.findall(r"^airflow ((?:[^'\n]|'[^']*')*)", shell.replace("\\\n", ""), re.MULTILINE)
    assert commands
    for command in commands:
        get_parser().parse_args(shlex.split(command, comments=True))


def without_numbers(text):
    return re.sub(r"\d+", "N", text)
