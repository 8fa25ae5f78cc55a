"""Reports, pruning, stalls and budgets, packed or not."""

import itertools
import json
import socket
import time

import pytest

from airflow_hpc_provider import Prune
from airflow_hpc_provider.exceptions import InvalidStage


def reporting(name, *lines, then="true"):
    said = "".join(f"printf '%s\\n' '{line}' >> $HPC_REPORTS; " for line in lines)
    return {"name": name, "command": said + then}


def test_reports_wake_propose_which_prunes_a_job_and_what_waits_for_it(hook, policy):
    seen = {}
    poor = reporting(
        "poor",
        '{"loss": 9}',
        "{not json",
        json.dumps("x" * 5000),
        '{"loss": nan}',
        then="printf 12 >> $HPC_REPORTS; sleep 100",
    )
    trap = '{"a": 1,"status":{"job_id":"x"}}'

    def propose(progress):
        if not progress.params:
            return [poor, {"name": "next", "command": "true", "after": "poor"}, reporting("good", trap)]
        seen.update(progress.reports)
        return [Prune("poor"), Prune("good")] if len(seen.get("poor", ())) == 2 and "good" not in progress.live else []

    result = hook.run_stage("s", propose=propose, policy=policy, timeout=60)

    pruned, following, good = result.job_statuses
    assert seen == {"poor": [{"loss": 9}, {"loss": "NaN"}], "good": [json.loads(trap)]}
    assert (pruned.status, pruned.reason, pruned.objectives) == ("cancelled", "pruned", {"loss": "NaN"})
    assert (result.success, following.status, good.status, good.nodes) == (
        True,
        "cancelled",
        "completed",
        [socket.gethostname()],
    )
    assert list(hook.iter_results(result.results_location)) == result.job_statuses


def test_reports_wake_propose_at_most_once_a_poll_interval(hook, policy):
    calls = []

    def propose(progress):
        calls.extend([time.monotonic()] * bool(progress.live))
        return (
            [] if progress.params else [{"command": "for n in $(seq 50); do echo $n >> $HPC_REPORTS; sleep 0.1; done"}]
        )

    hook.run_stage("s", propose=propose, policy=policy | {"poll_interval": 1}, timeout=60)

    assert calls
    assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(calls))


def test_slices_go_on_with_their_reports_a_retry_does_not_and_secrets_stay_out(hook, policy, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "open-sesame")
    command = "echo $HPC_ATTEMPT >> $HPC_REPORTS; exit $((HPC_ATTEMPT == 1 ? 3 : HPC_ATTEMPT == 2 ? 85 : 0))"
    jobs = [
        {"name": "long", "command": command},
        {"name": "chatty", "command": 'echo "\\"$K\\"" >> $HPC_REPORTS', "secrets": {"K": "var:key"}},
    ]
    seen = {}

    def propose(progress):
        seen.update(progress.reports)
        return [] if progress.params else jobs

    hook.run_stage("s", propose=propose, policy=policy | {"retry_max": 1, "continue_on": 85}, timeout=60)

    assert (seen["long"], [sorted(each) for each in seen["chatty"]]) == ([2, 3], [["location", "size"]])


def test_pruning_a_job_that_is_not_there_is_a_mistake(hook, policy):
    with pytest.raises(InvalidStage, match="no job of that name"):
        hook.run_stage("s", propose=lambda _: [Prune("typo")], policy=policy)


def test_only_a_job_that_writes_nothing_is_stalled_and_it_is_retried(run):
    def busy(write):
        return {"command": f"mkdir d; for n in $(seq 20); do {write}; sleep 0.3; done"}

    jobs = run(
        {"stall_timeout": 3, "retry_max": 1},
        hung={"command": "echo started; [ $HPC_ATTEMPT = 2 ] || sleep 100"},
        logs=busy("echo $n >&2"),
        reports=busy("echo $n >> $HPC_REPORTS"),
        files=busy("echo 1 > d/same"),
    )

    assert {name: [each["reason"] for each in job.history] for name, job in jobs.items() if job.history} == {
        "hung": ["stalled"]
    }
    assert {job.status for job in jobs.values()} == {"completed"}


def test_timeout_sec_holds_beside_stall_timeout(run):
    jobs = run({"stall_timeout": 3, "timeout_sec": 2}, chatty={"command": "while sleep 0.2; do echo; done"})

    assert jobs["chatty"].reason == "timeout"


def test_jobs_are_sent_as_the_budget_allows_and_the_rest_are_given_up(hook, policy, trace, tmp_path):
    count = f'{trace.count}; cd {tmp_path}; mkdir -p on; : >on/$$; ls on | wc -l >"$HPC_OBJECTIVES"; sleep 1; rm on/$$'
    jobs = [{"command": count, "resources": {"cpus": 2, "walltime": "1h"}}] * 5
    dear = {"name": "dear", "command": trace.count, "resources": {"cpus": 2, "walltime": "3h"}}
    policy = {**policy, "pack": None, "max_core_hours": 4.5}

    *cheap, last, child = hook.run_stage(
        "s", [*jobs, dear, {"command": "true", "after": "dear", "resources": {"walltime": "1m"}}], policy
    ).job_statuses

    assert ({job.status for job in cheap}, max(job.objectives for job in cheap) <= 2) == ({"completed"}, True)
    assert (last.status, last.reason, child.reason, len(trace.runs())) == (
        "cancelled",
        "over_budget",
        "upstream_failed",
        5,
    )


def test_a_search_ends_when_what_has_run_leaves_no_room(hook, policy):
    # Each counts for a minute until it has ended, and then for 2 s. So three fit, one after the other.
    limits = {"max_core_hours": 65.5 / 3600, "idle_timeout": 0}
    policy = policy | limits | ({"pack": {"cpus": 1, "walltime": "1m"}} if "pack" in policy else {})

    def propose(progress):
        time.sleep(1)
        return [] if progress.live else [{"command": "sleep 2", "resources": {"walltime": "1m"}}]

    *done, last = hook.run_stage("s", propose=propose, policy=policy, timeout=60).job_statuses

    assert ({job.status for job in done}, len(done) <= 3, last.reason) == ({"completed"}, True, "over_budget")


def test_a_budget_needs_a_walltime(hook, policy):
    with pytest.raises(InvalidStage, match="max_core_hours counts a live"):
        hook.submit_stage("s", [{"command": "true"}], policy | {"max_core_hours": 1})
