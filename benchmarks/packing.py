"""Packed stages, beside xargs on the same machine."""

import json
import os
import statistics
import subprocess
import time

from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.remote.runner.journal import Journal
from airflow_hpc_provider._core.staging import layout
from airflow_hpc_provider.hooks.slurm import SlurmHook
from benchmarks.arena import ToolFailed, arena, in_own_network
from benchmarks.tables import judged, table
from tests.rigs.slurm import SlurmRig
from tests.scale.stages import folder_of

_SLOTS, _TRIALS = 32, 2000
_RECORD = (
    "1 code=0 term=0 timeout=0 missing=0 restarts=0 parts=1 run=0 objectives={size} start={at} end={at}\n"
    "0m0.001s\n\njobs/{slot}/work\0end\0"
)


def packing():
    rows = []
    with arena(wrapped=True) as place, place.tool("provider") as call:
        site = place.sites["loopback"]
        call("packed", site, "true", 1, _SLOTS)
        for count, command, most, least in ((2000, "sleep 0.1", 1.5, 1), (20_000, "true", 1.5, 2.5)):
            place.cluster.reset()
            pairs = [(_xargs(command, count), call("packed", site, command, count, _SLOTS)) for _ in range(3)]
            floor, ours = statistics.median(x for x, _ in pairs), statistics.median(o.seconds for _, o in pairs)
            sbatch, files = len(place.cluster.faults.calls("sbatch")) // 3, pairs[0][1].value / count
            peer = in_own_network("with_hyperqueue", command, count, _SLOTS)
            seconds = (f"{each:.1f}" if each else "-" for each in (floor, ours, peer))
            ratios = [f"at most {most}: {judged(ours / floor, most=most)}"]
            ratios.append(f"at least {least}: {judged(peer / ours, least=least)}" if peer else "-")
            rows.append([f"{count:,} of `{command}`", *seconds, *ratios, sbatch, f"{files:.4f}"])
    head = ["Seconds on 32 slots", "`xargs -P`", "Ours", "HyperQueue", "Ours ÷ `xargs`", "HyperQueue ÷ ours"]
    return table([*head, "`sbatch`", "Files a job"], *rows)


def search():
    def propose(progress):
        return [{"command": "sleep 1"}] * min(4 * _SLOTS - len(progress.live), _TRIALS - len(progress.params))

    with SlurmRig() as cluster:
        os.environ["AIRFLOW_CONN_BENCHMARK"] = json.dumps(cluster.connection())
        hook, began = SlurmHook("benchmark", cluster.folder / "ledgers"), time.perf_counter()
        result = hook.run_stage("search", propose=propose, policy={"pack": {"cpus": _SLOTS}})
        seconds, sbatch = time.perf_counter() - began, len(cluster.faults.calls("sbatch"))
    if not result.success or len(result.job_statuses) != _TRIALS:
        raise ToolFailed(result.error_message)
    return table(
        [
            "2,000 trials of 1 s, 128 live on 32 slots",
            "Seconds",
            "`sbatch`, 1",
            "Share of the slots' time, at least 0.8",
        ],
        [
            "By the hook",
            f"{seconds:.1f}",
            judged(sbatch, most=1, digits=0),
            judged(_TRIALS / _SLOTS / seconds, least=0.8),
        ],
    )


def million():
    counts, figures = (100_000, 1_000_000), []
    with arena() as place:
        for count in counts:
            place.cluster.reset()
            # A process each, as they would be Airflow's.
            with place.tool("provider") as call:
                sent = call("submit_large", place.sites["loopback"], count)
                peak = call("peak_megabytes").value
            _prepare_records(place.cluster, Ledger.load(sent.value))
            with place.tool("provider") as call:
                seen = call("see_end", sent.value, place.sites["loopback"])
            with place.tool("provider") as call:
                collected = call("collect", sent.value, place.sites["loopback"])
                peak = max(peak, call("peak_megabytes").value)
            if collected.value != count:
                raise ToolFailed(f"Only {collected.value} of {count} jobs were collected")
            figures.append((sent.seconds, seen.seconds, collected.seconds, peak, seen.value))
    *times, peaks, stalls = zip(*figures, strict=True)
    titles = ["Seconds to submit", "Seconds to see that all have ended", "Seconds to collect"]
    return table(
        ["Packed", *(f"{count:,} jobs" for count in counts), "Cost a job, second ÷ first, at most 1.5"],
        *(
            [title, f"{few:.1f}", f"{many:.1f}", judged(many / few / 10, most=1.5)]
            for title, (few, many) in zip(titles, times, strict=True)
        ),
        ["**The worker's megabytes**, under 1,000", *(judged(each, most=1000, digits=0) for each in peaks), ""],
        ["**Longest stall of the loop in seconds**, under 0.2", *(judged(each, most=0.2) for each in stalls), ""],
    )


def _xargs(command, count):
    began = time.perf_counter()
    words = ["xargs", f"-P{_SLOTS}", "-n1", "bash", "-c", command]
    subprocess.run(words, input="x\n" * count, text=True, check=True)
    return time.perf_counter() - began


def _prepare_records(cluster, ledger):
    """What the runner of a queued allocation would have written, had every job given one number."""
    queue, allocation = ledger.submissions
    run = folder_of(ledger) / layout.run_dir(min(allocation.slots))
    run.mkdir(parents=True)
    journal, at, slots = Journal(str(run / "0"), None), f"{time.time():.3f}", list(queue.slots)
    for first in range(0, len(slots), 100):
        journal.tell(["claim", queue.token, *slots[first : first + 100]])
        for slot in slots[first : first + 100]:
            text = f"{slot}\n".encode()
            record = _RECORD.format(size=len(text), at=at, slot=slot).encode()
            places = [journal.keep("results", record), journal.keep("results", text), journal.keep("log", text), "0 0"]
            journal.tell(["start", queue.token, slot, at])
            journal.tell(["end", queue.token, slot, "completed", 0, at, at, 0, *places])
    journal.close("")
    cluster.run("scancel", allocation.native_id)
