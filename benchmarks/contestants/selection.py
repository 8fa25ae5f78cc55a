"""The example's fits, given the rates and epochs that its search has come to: by a pool, or by submitit."""

import importlib
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import submitit

example = importlib.import_module("example")
rows, rates, epochs = json.loads(sys.argv[1])
os.environ["HPC_REPORTS"] = os.devnull
depths = [2, 4, 8, 16]
if sys.argv[2] == "hand":
    table = example.prepare(rows)
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(partial(example.baseline, table), depths))
        networks = list(pool.map(partial(example.network, table), rates, epochs))
else:
    executor = submitit.SlurmExecutor("submitit")
    executor.update_parameters(partition="batch", mem="1GB", time=10, array_parallelism=4)
    table = executor.submit(example.prepare, rows).result()
    trees = executor.map_array(partial(example.baseline, table), depths)
    jobs = executor.map_array(partial(example.network, table), rates, epochs)
    networks = [job.result() for job in trees + jobs][len(trees) :]
print(json.dumps([each["error"] for each in networks]))
