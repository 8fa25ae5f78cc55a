"""PSI/J, which runs on the login node and has no SSH and no arrays."""

import tempfile
from pathlib import Path

import psij

_executor = psij.JobExecutor.get_instance("slurm")


def submit(site, count):
    _send(count, "down")


def complete(site, count):
    jobs = _send(count, "batch")
    for job in jobs:
        job.wait()
    return [int(job.spec.stdout_path.read_text()) for job in jobs]


def _send(count, queue):
    folder, jobs = Path(tempfile.mkdtemp(dir=".")).resolve(), []
    for number in range(count):
        spec = psij.JobSpec(
            executable="/bin/echo",
            arguments=[str(number)],
            stdout_path=folder / f"{number}.result",
            attributes=psij.JobAttributes(queue_name=queue),
        )
        jobs.append(psij.Job(spec))
        _executor.submit(jobs[-1])
    return jobs
