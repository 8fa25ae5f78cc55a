"""Call variants jointly over many samples, of which one is corrupt. The nodes need minimap2, samtools and bcftools.

Run it again with another ``min_quality``: only the filter is repeated, and the corrupt sample is tried once more.
"""

from airflow.sdk import DAG

from airflow_hpc_provider import Job, Policy, Resources, output_file
from airflow_hpc_provider.operators.slurm import SlurmOperator

SAMPLES = ["liver", "lung", "skin", "torn"]


def simulate(samples, length=20_000, depth=20):
    """Stands for a sequencer. Returns the positions at which each sample differs from the reference."""
    import gzip
    import random
    from pathlib import Path

    dice, truth = random.Random(1), {}
    reference = dice.choices("ACGT", k=length)
    Path("ref.fa").write_text(f">chr\n{''.join(reference)}\n")
    for sample in samples:
        genome, truth[sample] = list(reference), sorted(dice.sample(range(500, length - 500), 8))
        for position in truth[sample]:
            genome[position - 1] = dice.choice("ACGT".replace(genome[position - 1], ""))
        starts = (dice.randrange(length - 100) for _ in range(depth * length // 100))
        reads = "".join(f"@r{n}\n{''.join(genome[at : at + 100])}\n+\n{'I' * 100}\n" for n, at in enumerate(starts))
        packed = gzip.compress(reads.encode(), mtime=0)
        Path(f"{sample}.fq.gz").write_bytes(packed[:5000] if sample == "torn" else packed)
    return truth


def chain(sample, reads):
    return [
        Job(
            name=f"align_{sample}",
            # minimap2 would take a file that has been cut short for a whole one.
            command=f"gzip -t a.fq.gz; minimap2 -ax sr -R '@RG\\tID:{sample}\\tSM:{sample}' ref.mmi a.fq.gz > a.sam",
            inputs=[{"job": "index", "source": "ref.mmi"}, reads | {"path": "a.fq.gz"}],
            outputs={"path": "a.sam", "temporary": True},
        ),
        Job(
            name=f"sort_{sample}",
            command="samtools sort -o a.bam a.sam",
            inputs={"job": f"align_{sample}", "source": "a.sam"},
            outputs={"path": "a.bam", "publish_to": "{{ params.project }}/bam", "save_as": f"{sample}.bam"},
        ),
    ]


with DAG("example_variants", params={"project": "~/variants", "min_quality": 30}):
    data = SlurmOperator(
        task_id="sequence",
        conn_id="cluster",
        job=Job(function=simulate, params={"samples": SAMPLES}, outputs=["ref.fa", "*.fq.gz"]),
        reuse_completed="any_run",
    )
    reference = output_file(data, "ref.fa")
    SlurmOperator(
        task_id="call",
        conn_id="cluster",
        jobs=[
            Job(name="index", command="minimap2 -x sr -d ref.mmi ref.fa", inputs=reference),
            *(job for sample in SAMPLES for job in chain(sample, output_file(data, f"{sample}.fq.gz"))),
            Job(
                name="joint",
                command="bcftools mpileup -f ref.fa sort_*/a.bam | bcftools call -mv -o raw.vcf",
                inputs=[reference, {"jobs": "sort_*", "source": "a.bam", "min_success_ratio": 0.75}],
            ),
            Job(
                name="filter",
                command="bcftools view -i 'QUAL>={{ params.min_quality }}' -o calls.vcf raw.vcf",
                inputs={"job": "joint", "source": "raw.vcf"},
                outputs={"path": "calls.vcf", "publish_to": "{{ params.project }}", "save_as": "{name}"},
            ),
        ],
        job_defaults=Job(resources=Resources(cpus=1, memory="500MB", walltime="10m")),
        policy=Policy(min_success_ratio=0.8),
        reuse_completed="any_run",
    )
