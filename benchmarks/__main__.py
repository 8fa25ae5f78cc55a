"""python -m benchmarks [ROW ...] [--write]"""

import argparse
import os
import platform
import re
import sys
import time
import traceback
from pathlib import Path

from benchmarks import packages, rows
from benchmarks.batches import batch
from benchmarks.calls import calls
from benchmarks.campaigns import adding, campaigns, chain
from benchmarks.environments import environment
from benchmarks.mapped import mapped
from benchmarks.overheads import instant, overheads
from benchmarks.packing import million, packing, search
from benchmarks.past_results import results
from benchmarks.pipelines import gathering, unchanged
from benchmarks.tab import tab
from benchmarks.transfers import transfers
from benchmarks.workloads import pruning, selection, variants
from tests.rigs.slurm import RELEASE

_PAGE = packages.ROOT / "docs" / "performance.md"
_ROWS = {
    row.__name__: row
    for row in (
        *(rows.submit, rows.complete, rows.notice, rows.watch, rows.growth),
        *(campaigns, pruning, adding, chain, packing, calls, search, million, overheads, instant, mapped),
        *(transfers, environment, unchanged, gathering),
        results,
        tab,
        batch,
        *(variants, selection),
    )
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description="Times this provider beside its peers.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(_ROWS)}; by default all")
    parser.add_argument("--write", action="store_true", help="put the figures into docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(_ROWS):
        parser.error(f"there is no row {min(unknown)!r}; choose from: {', '.join(_ROWS)}")

    failed, load = [], os.getloadavg()[0]
    for name in arguments.rows or _ROWS:
        began = time.monotonic()
        try:
            table = _ROWS[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        text = f"{table}\n\n`python -m benchmarks {name}` on {_machine()}; load average {load:.1f} at the start."
        print(f"## {name} ({time.monotonic() - began:.0f} s)\n\n{text}\n", flush=True)
        if arguments.write:
            before, _, rest = _PAGE.read_text().partition(opening := f"<!-- {name} -->\n")
            _PAGE.write_text(f"{before}{opening}{text}\n{rest[rest.index(f'<!-- /{name} -->') :]}")
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}")


def _machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return ", ".join([cores, f"Python {platform.python_version()}", f"Slurm {RELEASE}"])


main()
