"""Prints the seconds that TOOL takes from nothing to the values of COUNT calls of FUNCTION, on SLOTS processes."""

import multiprocessing
import sys
import tempfile
import time

from benchmarks import called


def dask(function, numbers, slots):
    from distributed import Client, LocalCluster

    yield
    options = {"n_workers": slots, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client.gather(client.map(function, numbers))


def parsl(function, numbers, slots):
    from parsl import Config, HighThroughputExecutor, load, python_app

    yield
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=slots)
    with tempfile.TemporaryDirectory() as folder, load(Config([executor], run_dir=folder, initialize_logging=False)):
        yield [each.result() for each in list(map(python_app(function), numbers))]


def pool(function, numbers, slots):
    yield
    with multiprocessing.Pool(slots) as workers:
        yield workers.map(function, numbers)


if __name__ == "__main__":
    tool, name, count, slots = sys.argv[1:]
    # Neither its import nor its shutdown is timed.
    steps = globals()[tool](getattr(called, name), range(int(count)), int(slots))
    next(steps)
    began = time.perf_counter()
    assert next(steps) == list(range(int(count)))
    print(time.perf_counter() - began, flush=True)
    next(steps, None)
