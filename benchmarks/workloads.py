"""The examples in a real Airflow, beside the same programs run by hand, by Snakemake and by submitit."""

import getpass
import json
import subprocess
import time
from pathlib import Path

from benchmarks import packages
from benchmarks.arena import ToolFailed
from benchmarks.batches import seconds_of
from benchmarks.mapped import CONFIG
from benchmarks.tables import judged, table
from tests.conftest import EXAMPLES
from tests.docs.by_hand import by_hand, functions_of
from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig

_CONTESTANTS = Path(__file__).with_name("contestants")
_BASES = 1_000_000
_SEARCH = {"rows": 20_000, "trials": 12, "epochs": 40}
_BY_HAND = r"""minimap2 -x sr -d ref.mmi ref.fa
echo liver lung skin | xargs -n 1 -P 2 sh -ec 'gzip -t $0.fq.gz
    minimap2 -ax sr -R "@RG\tID:$0\tSM:$0" ref.mmi $0.fq.gz > $0.sam; samtools sort -o $0.bam $0.sam'
bcftools mpileup -f ref.fa *.bam | bcftools call -mv | bcftools view -i 'QUAL>=30' -o calls.vcf
"""


def variants():
    with SlurmRig(accounting=True) as cluster:
        hand, theirs, ours = (_folder(cluster, name) for name in ("hand", "snakemake", "ours"))
        began = time.monotonic()
        by_hand("example_variants", f"simulate(['liver', 'lung', 'skin', 'torn'], {_BASES})", hand)
        floor = time.monotonic() - began + _run(cluster, hand, "bash", "-ec", _BY_HAND)[0]

        with AirflowRig(connections={"cluster": cluster.connection()}, config=CONFIG) as airflow:
            _write(airflow, "example_variants", ("length=20_000", f"length={_BASES}"))
            first, second = (
                _trigger(airflow, cluster, "example_variants", {"project": str(ours), "min_quality": least})
                for least in (31, 30)
            )

        (theirs / "example.py").write_text(functions_of("example_variants"))
        words = [packages.snakemake(), "-s", _CONTESTANTS / "variants.smk", "--executor", "slurm", "--jobs", "10"]
        words += ["--default-resources", "mem_mb=1500", "runtime=10", "slurm_partition=batch", "slurm_account=science"]
        peer, again = (
            _run(cluster, theirs, *words, "--config", f"least={least}", f"bases={_BASES}") for least in (31, 30)
        )
        if not _calls(hand) == _calls(theirs) == _calls(ours):
            raise ToolFailed("The three have called different variants")
    return _table("Snakemake", floor, first, second, peer, again)


def selection():
    with SlurmRig(accounting=True) as cluster:
        with AirflowRig(connections={"cluster": cluster.connection()}, config=CONFIG) as airflow:
            _write(airflow, "example_model_selection")
            first, second = (_trigger(airflow, cluster, "example_model_selection", _SEARCH) for _ in range(2))
            trials = airflow.xcom(first[2], "search")["job_statuses"]
            best = airflow.xcom(first[2], "choose")["network"]
            epochs = [each["objectives"].get("epoch", _SEARCH["epochs"]) for each in trials]
            rates = [each["objectives"]["rate"] for each in trials]

        folder = _folder(cluster, "peers")
        (folder / "example.py").write_text(functions_of("example_model_selection"))
        words = [
            packages.learning_python(),
            _CONTESTANTS / "selection.py",
            json.dumps([_SEARCH["rows"], rates, epochs]),
        ]
        floor, peer = (_run(cluster, folder, *words, way) for way in ("hand", "submitit"))
        if floor[2] != peer[2] or best not in json.loads(floor[2]):
            raise ToolFailed("The three have found different errors")
    return _table("submitit", floor[0], first, second, peer, peer)


def pruning():
    figures, loop = [], "    for epoch in range(1, epochs + 1):\n"
    with SlurmRig() as cluster, AirflowRig(connections={"cluster": cluster.connection()}, config=CONFIG) as airflow:
        for prunes in (False, True):
            slow = (loop, f"{loop}        __import__('time').sleep(0.6)\n")
            # Or the second search would take the first one's trials.
            afresh = ('"any_run"', "False")
            _write(airflow, "example_model_selection", slow, afresh, ("prunes: bool = True", f"prunes={prunes}"))
            run = _trigger(airflow, cluster, "example_model_selection", {"rows": 4000})[2]
            used = sum(job["metrics"].get("total_core_hours", 0) for job in airflow.xcom(run, "search")["job_statuses"])
            figures.append((used, airflow.xcom(run, "choose")["network"]))
    (whole, error), (pruned, found) = figures
    return table(
        ["24 trials", "Without pruning", "With it", "Target"],
        ["Core-hours", f"{whole:.3f}", f"{pruned:.3f}", f"0.5 times: {judged(pruned / whole, most=0.5)}"],
        ["The best error", f"{error:.3f}", f"{found:.3f}", f"1.05 times: {judged(found / error, most=1.05)}"],
    )


def _folder(cluster, name):
    (folder := cluster.folder / name).mkdir()
    return folder


def _write(airflow, example, *changes):
    source = (EXAMPLES / f"{example}.py").read_text()
    for old, new in changes:
        if old not in source:
            raise ToolFailed(f"{example} no longer has {old!r}")
        source = source.replace(old, new)
    airflow.write_dag(f"{example}.py", source)


def _trigger(airflow, cluster, dag_id, conf):
    """Seconds, Slurm's commands, and the run."""
    cluster.faults.reset()
    seconds, run = seconds_of(airflow, dag_id, conf)
    return seconds, len(cluster.faults.calls()), run


def _run(cluster, folder, *words):
    """Seconds, Slurm's commands, and what it has printed."""
    env = {"HOME": folder, "USER": getpass.getuser(), "OMP_NUM_THREADS": "1", "SLURM_CONF": cluster.env["SLURM_CONF"]}
    env |= {"PATH": f"{folder}:{cluster.faults.bin}:{cluster.bin}:/usr/bin:/bin", "PYTHONPATH": folder}
    # Snakemake drops Slurm's variables before it calls srun.
    (folder / "srun").write_text(f'#!/bin/sh\nSLURM_CONF={env["SLURM_CONF"]} exec {cluster.bin}/srun "$@"\n')
    (folder / "srun").chmod(0o755)
    cluster.faults.reset()
    began = time.monotonic()
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise ToolFailed(done.stderr[-5000:])
    return time.monotonic() - began, len(cluster.faults.calls()), done.stdout


def _calls(folder):
    return [line for line in (folder / "calls.vcf").read_text().splitlines() if not line.startswith("##")]


def _table(title, floor, first, second, peer, again):
    def row(name, ours, theirs, most):
        return [name, f"{ours:.0f}", f"{theirs:.0f}", f"{most} times: {judged(ours / theirs, most=most)}"]

    return table(
        ["", "Ours", "The other", "Target"],
        row("Seconds to results, beside a run by hand", first[0], floor, 1.25),
        row(f"The same beside {title}", first[0], peer[0], 0.5),
        row("Slurm's commands", first[1], peer[1], 0.1),
        row("Seconds for a second run", second[0], again[0], 0.5),
    )
