"""Prints the seconds that HyperQueue takes for COMMAND, COUNT times on SLOTS, with its server and worker already up."""

import sys
import tempfile
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

command, count, slots = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(int(slots))) as cluster:
    client, began, job = cluster.client(), time.perf_counter(), Job(folder)
    for _ in range(int(count)):
        job.program(["bash", "-c", command], stdout=None, stderr=None)
    client.wait_for_jobs([client.submit(job)])
    print(time.perf_counter() - began)
