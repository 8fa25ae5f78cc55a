"""submitit, which runs on the login node and has no SSH."""

import tempfile

import submitit

_ARRAY = 1000


def submit(site, count):
    _send(count, "down")


def complete(site, count):
    return [job.result() for job in _send(count, "batch")]


def _send(count, queue):
    executor = submitit.SlurmExecutor(tempfile.mkdtemp(dir="."))
    executor.update_parameters(partition=queue)
    arrays = (range(at, min(at + _ARRAY, count)) for at in range(0, count, _ARRAY))
    return [job for numbers in arrays for job in executor.map_array(int, numbers)]
