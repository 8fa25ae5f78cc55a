"""One module for each tool, run in a process of its own by `python -m benchmarks.contestants`.

`submit(site, count)` returns when `count` different jobs are in the partition `down`. `complete(site, count)`
runs jobs that each give their number, and returns the numbers. `site` is the cluster's connection.
"""
