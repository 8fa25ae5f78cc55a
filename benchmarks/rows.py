"""The measurements. Each gives Markdown: its figures, and whether its targets were met."""

import contextlib
import statistics
import sys

from airflow_hpc_provider._core.model.ledger import Ledger
from benchmarks.arena import ToolFailed, arena
from benchmarks.tables import judged, table
from tests.rigs.waiting import wait_for
from tests.scale import stages

US, FLOOR, DPDISPATCHER, SSH_OPERATOR = "This provider", "Floor", "DPDispatcher, array", "`SSHRemoteJobOperator`"
SUBMITIT, PSIJ = "submitit (no SSH)", "PSI/J (no SSH)"
_TOOLS = {
    FLOOR: "floor",
    US: "provider",
    DPDISPATCHER: "with_dpdispatcher",
    SSH_OPERATOR: "with_ssh_operator",
    SUBMITIT: "with_submitit",
    PSIJ: "with_psij",
}
# These submit each job by itself, so they are timed on this many and the time is scaled up.
_SAMPLES = {SSH_OPERATOR: 40, PSIJ: 100}
_WATCHED_SAMPLE = 100
_POLL_INTERVAL = 30


def submit():
    times = {}
    with arena(accounting=True) as place:
        columns = [(count, link) for count in (1000, 10_000) for link in place.sites]
        for title, name in _TOOLS.items():
            with place.tool(name) as call, _excusing(title):
                call("submit", place.sites["loopback"], 2)
                for count, link in _open_to(title, columns):
                    sample, runs = _SAMPLES.get(title, count), []
                    for _ in range(5 if title in (US, FLOOR) else 1):
                        place.cluster.reset()
                        runs.append(call("submit", place.sites[link], sample).seconds * count / sample)
                        wait_for(lambda n=sample: len(place.cluster.live_jobs()) >= n, 60, f"{title}'s jobs")
                    times[title, (count, link)] = statistics.median(runs)
    return table(
        ["Seconds to submit", *(f"{count:,} jobs, {link}" for count, link in columns)],
        *([title, *(_seconds(times.get((title, at)), title in _SAMPLES) for at in columns)] for title in _TOOLS),
        ["**Ours ÷ floor**, at most 2", *(_ratio(times, at, US, FLOOR, most=2) for at in columns)],
        ["**DPDispatcher ÷ ours**, at least 5", *(_ratio(times, at, DPDISPATCHER, US, least=5) for at in columns)],
    )


def complete():
    times = {}
    with arena(accounting=True) as place:
        columns = [(100, link) for link in place.sites]
        for title, name in _TOOLS.items():
            with place.tool(name) as call, _excusing(title):
                call("submit", place.sites["loopback"], 2)
                for count, link in _open_to(title, columns):
                    runs = []
                    for _ in range(3 if title in (US, FLOOR) else 1):
                        place.cluster.reset()
                        seconds, numbers = call("complete", place.sites[link], count)
                        if sorted(numbers, key=str) != sorted(range(count), key=str):
                            raise ToolFailed(f"The results are wrong: {numbers}")
                        runs.append(seconds)
                    times[title, (count, link)] = statistics.median(runs)
    return table(
        ["Seconds until 100 results are in hand", *place.sites],
        *([title, *(_seconds(times.get((title, at))) for at in columns)] for title in _TOOLS),
        ["**Ours ÷ floor**, at most 1.5", *(_ratio(times, at, US, FLOOR, most=1.5) for at in columns)],
        *(
            [f"**{peer} ÷ ours**, at least 1", *(_ratio(times, at, peer, US, least=1) for at in columns)]
            for peer in (DPDISPATCHER, SSH_OPERATOR)
        ),
    )


def notice():
    """Old stages are young ones whose ledgers have been dated back."""
    young = [(age, 2.3 + 3.1 * number) for number, age in enumerate([0, 0, 0, 60, 0, 120, 0, 180, 0, 240, 0])]
    old = [(3600, seconds) for seconds in (3, 9, 16, 23)]
    with arena() as place, place.tool("provider") as call:
        cases = [(site, *case) for site in place.sites.values() for case in young + old]
        delays = iter(call("notice", cases).value)
        found = [([next(delays) for _ in young], [next(delays) for _ in old]) for _ in place.sites]
    return table(
        ["Seconds from the last job's end to the event", *place.sites],
        ["**First five minutes, median**, under 2", *(judged(statistics.median(new), most=2) for new, _ in found)],
        ["First five minutes, longest", *(f"{max(new):.2f}" for new, _ in found)],
        ["**After an hour, longest**, within 30", *(judged(max(late), most=_POLL_INTERVAL) for _, late in found)],
    )


def watch():
    ages, figures = {"first minute": 0, "after an hour": 3600}, {}
    with arena() as place:
        with place.tool("provider") as call:
            model = Ledger.load(call("submit", place.sites["loopback"], 1).value)
        ledgers = [ledger.dump() for ledger in stages.clones(place.cluster, model, 1000)]
        for link, site in place.sites.items():
            for label, age in ages.items():
                with place.tool("provider") as call:
                    seconds = _POLL_INTERVAL if age else 60
                    figures[label, link] = call("watch", site, model.stage_id, ledgers, age, seconds).value
            with place.tool("with_ssh_operator") as call:
                figures[SSH_OPERATOR, link] = call("watch", site, _WATCHED_SAMPLE, 10).value
    links = list(place.sites)
    theirs = {link: figures[SSH_OPERATOR, link]["cpu"] * 1000 / _WATCHED_SAMPLE for link in links}
    return table(
        ["Watching 1,000 tasks", *links],
        [f"{SSH_OPERATOR}, share of a core", *(f"≈ {theirs[link]:.1%}" for link in links)],
        *([f"Ours, {label}", *(f"{figures[label, link]['cpu']:.1%}" for link in links)] for label in ages),
        *(
            [
                f"**Ours ÷ theirs, {label}**, at most 0.1",
                *(judged(figures[label, link]["cpu"] / theirs[link], most=0.1, digits=3) for link in links),
            ]
            for label in ages
        ),
        [
            "**Longest stall of our loop in seconds**, under 0.2",
            *(judged(max(figures[label, link]["stall"] for label in ages), most=0.2) for link in links),
        ],
    )


def growth():
    counts, figures = (1000, 10_000, 50_000), []
    with arena(wrapped=True) as place:
        site = place.sites["loopback"]
        for count in counts:
            place.cluster.reset()
            with place.tool("provider") as call:
                call("submit", site, 2)
                before = call("peak_megabytes").value
                sent = call("submit", site, count)
                with stages.complete_as_replicas(place.cluster, Ledger.load(sent.value)):
                    seen, collected = call("see_end", sent.value), call("collect", sent.value)
                if collected.value != count:
                    raise ToolFailed(f"Only {collected.value} of {count} jobs were collected")
                memory = call("peak_megabytes").value - before
            figures.append((sent.seconds, seen.seconds, collected.seconds, memory, seen.value))
    *measures, stalls = zip(*figures, strict=True)
    titles = ["Seconds to submit", "Seconds to see that all have ended", "Seconds to collect", "Megabytes added"]
    return table(
        ["On loopback", *(f"{count:,} jobs" for count in counts), "Cost a job at 50,000 ÷ at 10,000, at most 1.5"],
        *(
            [title, *(f"{value:.2f}" for value in values), judged(values[2] / values[1] / 5, most=1.5)]
            for title, values in zip(titles, measures, strict=True)
        ),
        ["**Longest stall of the loop in seconds**, under 0.2", *(judged(each, most=0.2) for each in stalls), ""],
    )


@contextlib.contextmanager
def _excusing(title):
    """A peer that fails leaves gaps in the table."""
    try:
        yield
    except (ToolFailed, AssertionError) as error:
        if title == US:
            raise
        print(f"{title} failed: {error}", file=sys.stderr)


def _open_to(title, columns):
    return [(count, link) for count, link in columns if link == "loopback" or title not in (SUBMITIT, PSIJ)]


def _seconds(value, scaled=False):
    return "-" if value is None else f"≈ {value:.0f}" if scaled else f"{value:.2f}"


def _ratio(times, column, over, under, **target):
    if (over, column) not in times or (under, column) not in times:
        return "not measured"
    return judged(times[over, column] / times[under, column], **target)
