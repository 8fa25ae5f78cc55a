"""The three real workloads, through Airflow and Slurm, beside the same programs run by hand."""

import subprocess
from pathlib import Path

import pytest

from tests.conftest import QUICK
from tests.docs.by_hand import by_hand


def python_with(slurm, package):
    (found,) = Path(slurm.work_dir).glob(f".environments-*/**/site-packages/{package}/__init__.py")
    return found.parents[4] / "bin/python"


def jobs_of(airflow, run, task_id):
    return {job["name"]: job for job in airflow.xcom(run, task_id)["job_statuses"]}


def repeated(first, second):
    return sorted(name for name, job in second.items() if job["stage_id"] != first.get(name, {}).get("stage_id"))


def calls_in(text):
    return [line for line in text.splitlines() if not line.startswith("##")]


def test_variant_calling(airflow, run_example, slurm, tmp_path):
    project, cluster = tmp_path / "project", slurm.connection(**QUICK)
    truth = by_hand("example_variants", "simulate(['liver', 'lung', 'skin', 'torn'])", tmp_path)
    script = r"""for s in liver lung skin; do
        minimap2 -ax sr -R "@RG\tID:$s\tSM:$s" ref.fa $s.fq.gz | samtools sort -o $s.bam
    done; bcftools mpileup -f ref.fa *.bam | bcftools call -mv"""
    header, *rows = calls_in(
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    )

    first = jobs_of(airflow, run_example("example_variants", {"project": str(project)}, cluster=cluster), "call")

    assert calls_in((project / "calls.vcf").read_text()) == [header, *rows]
    assert [int(row.split()[1]) for row in rows] == sorted(truth["liver"] + truth["lung"] + truth["skin"])
    assert {name: job["reason"] for name, job in first.items() if job["reason"]} == {
        "align_torn": "exit_code",
        "sort_torn": "upstream_failed",
    }
    assert sorted(path.name for path in project.glob("bam/*.bam")) == ["liver.bam", "lung.bam", "skin.bam"]
    assert not list(Path(first["index"]["work_dir"]).parents[1].rglob("a.sam"))

    least = sorted(float(row.split()[5]) for row in rows)[len(rows) // 2] - 0.01
    second = jobs_of(airflow, run_example("example_variants", {"project": str(project), "min_quality": least}), "call")

    assert repeated(first, second) == ["align_torn", "filter", "sort_torn"]
    assert calls_in((project / "calls.vcf").read_text()) == [
        header,
        *(row for row in rows if float(row.split()[5]) >= least),
    ]


def test_model_selection(airflow, run_example, slurm, tmp_path):
    run = run_example(
        "example_model_selection", {"rows": 4000, "trials": 5, "epochs": 30}, cluster=slurm.connection(**QUICK)
    )

    trials, chosen = jobs_of(airflow, run, "search"), airflow.xcom(run, "choose")
    best = trials[chosen["trial"]]
    assert airflow.xcom(run, "prepare")["type"].endswith("DataFrame")
    assert (len(trials), {job["reason"] for job in trials.values()} <= {None, "pruned"}) == (5, True)
    expression = "[baseline(prepare(4000), depth) for depth in (2, 4, 8, 16)]"
    expression = f"[{expression}, network(prepare(4000), {best['objectives']['rate']}, 30)]"
    trees, network = by_hand("example_model_selection", expression, tmp_path, python_with(slurm, "sklearn"))
    assert (airflow.xcom(run, "baseline"), best["objectives"]) == (trees, network)
    assert chosen["network"] < chosen["tree"]


def test_active_learning(airflow, run_example, slurm, tmp_path):
    project = tmp_path / "copper"

    def learn(tolerance):
        run = run_example(
            "example_active_learning",
            {"project": str(project), "tolerance": tolerance},
            cluster=slurm.connection(**QUICK),
        )
        return jobs_of(airflow, run, "learn")

    first = learn(0.9)
    assert len(slurm.faults.calls("sbatch")) == 1
    second = learn(0.04)

    *_, last = second.values()
    assert (repeated(first, second), len(first)) == (sorted(second.keys() - first.keys()), 10)
    assert last["objectives"]["labels"] == len(list(project.glob("label_*"))) > 8
    number, python = int(last["name"].removeprefix("explore_")), python_with(slurm, "ase")
    assert last["objectives"] == pytest.approx(
        by_hand("example_active_learning", f"explore({number}, 1)", project, python)
    )
    assert second["label_0_0"]["objectives"] == by_hand(
        "example_active_learning", "label()", Path(second["label_0_0"]["work_dir"]), python
    )
    # EMT's own is 3.59 Å.
    assert last["objectives"]["lattice_constant"] == pytest.approx(3.59, abs=0.015)
    assert last["objectives"]["doubt"] < 0.04
