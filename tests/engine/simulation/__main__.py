"""Plays stories with the real engine on a cluster in memory, and counts what went wrong."""

import argparse
import itertools
import sys
import time

from tests.chaos.tally import Tally
from tests.engine.simulation.story import play


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.engine.simulation", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="run at least this many (default: 100000)")
    parser.add_argument("--faults", type=int, default=10_000, help="inject at least this many (default: 10000)")
    parser.add_argument("--first", type=int, default=0, help="the first story's seed (default: 0)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="play only this story, and print its log")
    options = parser.parse_args()

    began, total, stories = time.process_time(), Tally(), 0
    for tally, lines in play(itertools.count(options.first) if options.replay is None else [options.replay]):
        total.add(tally)
        stories += 1
        for line in tally.findings[:1] if options.replay is None else [*lines, *tally.findings]:
            print(line, flush=True)
        if total.jobs >= options.jobs and total.faults.total() >= options.faults:
            break
    print(total.table(), f"{stories} stories, {time.process_time() - began:.0f} s of CPU. {total}", sep="\n\n")
    return 1 if total.findings else 0


if __name__ == "__main__":
    sys.exit(main())
