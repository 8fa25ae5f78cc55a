"""`JobStatus.files`, and the inputs that are made of them. `tests/operators/test_upstream.py` has Airflow's part."""

import hashlib
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model import links, sizes
from airflow_hpc_provider._core.staging import relay
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.contract.suite import FAST, finish
from tests.files.later_stage import one, run_after, some, submit_after
from tests.rigs.link import Link
from tests.rigs.waiting import wait_for

ODD = "a [1] $(b) '景'.txt"
MAKE = r"""
mkdir -p case/empty; echo "$HPC_JOB_NAME" > case/name; printf 'x\r\n' > "$ODD"; printf '\0\1' > raw
chmod 750 raw; touch -d @1100000000 raw
"""
LOOK = "find -L . -mindepth 1 -type f -printf '%P %s %m\\n' -o -type d -empty -printf '%P/\\n' | LC_ALL=C sort"


def maker(name, **more):
    return {"name": name, "command": MAKE, "env": {"ODD": ODD}, "outputs": ["case", ODD, "raw"], **more}


def seen(result):
    assert result.success, result.error_message
    return [job.stdout.splitlines() for job in result.job_statuses]


def test_files_says_where_each_output_is_and_never_where_it_was(hook, policy, tmp_path):
    command = "echo a > small; printf '\\0' > raw"
    jobs = [
        {"name": "kept", "command": command, "outputs": ["small", {"path": "raw", "download_to": "got"}]},
        {"name": "mine", "command": command, "outputs": ["small"], "working_dir": tmp_path / "mine"},
    ]
    kept, mine = hook.run_stage("s", jobs, policy).job_statuses
    downloaded = {"location": str(tmp_path / "got/kept/raw"), "size": 1, "conn_id": None}
    assert kept.files == {
        "small": {"location": f"{kept.work_dir}/small", "size": 2, "conn_id": hook.conn_id},
        "raw": downloaded,
    }
    assert mine.files == {"small": {"location": str(tmp_path / "mine/small"), "size": 2, "conn_id": hook.conn_id}}

    stage_id = hook.submit_stage("s", jobs, policy | {"cleanup": "on_success"})
    for cleaned, own in (finish(hook, stage_id).job_statuses, hook.list_stages()[-1].job_statuses):
        assert not Path(cleaned.work_dir).exists()
        assert cleaned.files == {"small": {"location": None, "size": 2, "conn_id": None}, "raw": downloaded}
        assert own.files == mine.files
    with pytest.raises(InvalidStage, match="has gone with its node or its stage folder"):
        hook.run_stage("s", [{"command": "true", "inputs": cleaned.files["small"]}], policy)


def test_a_result_that_is_given_early_does_not_point_to_what_the_next_job_overwrites(hook, policy, trace, tmp_path):
    job = {"outputs": "raw", "working_dir": tmp_path / "mine"}
    jobs = [
        {"name": "a", "command": "printf 'a\\0' > raw", **job},
        {"command": f"{trace.wait}; printf 'b\\0' > raw", "after": "a", **job},
    ]
    ended = [(each, trace.go())[0] for each in hook.as_completed(hook.submit_stage("s", jobs, policy))]
    for field in ("files", "outputs"):
        assert [Path(getattr(each, field)["raw"]["location"]).read_bytes() for each in ended] == [b"a\0", b"b\0"]


def test_a_later_stage_gets_its_own_copies_as_they_were(hook, policy, tmp_path):
    jobs = [maker("a"), maker("../b", working_dir=tmp_path / "mine"), maker("bad", command=f"{MAKE}false")]
    earlier = hook.run_stage("s", jobs, policy)
    spoil = "find -L . -type f -exec sh -c 'echo spoilt > \"$1\"' sh {} ';'"
    later = [
        {"inputs": some()},
        {"inputs": some("r*", "a") | {"path": "in"}},
        {"inputs": [one("case", "a"), one(ODD, "../b") | {"path": "odd"}], "working_dir": tmp_path / "later"},
        {"inputs": earlier.job_statuses[0].files["raw"], "command": f"stat -c %Y raw; {spoil}"},
    ]
    result = run_after(earlier, hook, [{"command": f"{LOOK}; {spoil}"} | job for job in later], policy)

    def of(folder, size):
        return [f"{folder}/{each}" for each in (f"{ODD} 3 644", "case/empty/", f"case/name {size} 644", "raw 2 750")]

    assert seen(result) == [
        [*of("..%2Fb", 5), *of("a", 2)],
        ["in/a/raw 2 750"],
        ["case/empty/", "case/name 2 644", "odd 3 644"],
        ["1100000000"],
    ]
    assert [Path(job.files["raw"]["location"]).read_bytes() for job in earlier.job_statuses] == [b"\0\1"] * 3


def test_a_large_file_is_linked_read_only_and_later_copies_have_its_mode(hook, policy, monkeypatch):
    earlier = hook.run_stage("s", [maker("a")], policy)
    job = {"command": "stat -c %F raw; stat -Lc %a raw", "inputs": one("raw")}
    with monkeypatch.context() as limits:
        limits.setattr(links, "LINK_FROM", 2)
        limits.setattr(links, "COPIES_UP_TO", 3)
        assert seen(run_after(earlier, hook, [job, job], policy)) == [["symbolic link", "550"]] * 2
    assert seen(run_after(earlier, hook, [job], policy)) == [["regular file", "750"]]


def test_what_cannot_be_taken_is_refused_with_the_reason(hook, tmp_path):
    earlier = hook.run_stage("s", [maker("a"), maker("b")], FAST)
    a, b = (Path(job.work_dir) for job in earlier.job_statuses)
    (a / "raw").unlink()
    (b / "raw").write_bytes(b"\2\3")
    for wanted, said in (
        (one("raw", "a"), "'raw' of job 'a' in task 'earlier' is not at .*/raw on connection .* purged"),
        (one("raw", "b"), "has changed since its job ended"),
        (one(ODD), "2 jobs have written one. Name one with job="),
        (one("row", "a"), "Only outputs that are not temporary can be taken, which here is: .*'raw'"),
        (one("raw", "c"), "Its jobs are: 'a', 'b'"),
        (some("*.bam"), "has an output that matches '\\*.bam'"),
        (one("../raw"), "outside the job's working folder"),
    ):
        with pytest.raises(InvalidStage, match=said):
            run_after(earlier, hook, [{"command": f"touch {tmp_path}/ran", "inputs": wanted}], FAST)
    assert not (tmp_path / "ran").exists()


def test_a_file_that_goes_or_changes_while_its_taker_waits_fails_that_job(hook, policy, trace):
    earlier = hook.run_stage("s", [maker("a")], policy)
    takers = [{"command": "true", "inputs": one(path), "after": "first"} for path in ("raw", ODD)]
    stage_id = submit_after(earlier.model_dump(), hook, [{"name": "first", "command": trace.wait}, *takers], policy)
    Path(earlier.job_statuses[0].work_dir, "raw").write_bytes(b"\2\3")
    Path(earlier.job_statuses[0].work_dir, ODD).unlink()
    trace.go()
    _, changed, gone = finish(hook, stage_id).job_statuses
    assert (changed.reason, gone.reason) == ("changed_input", "changed_input")
    assert ("has changed since the task" in changed.message, "purged" in gone.message) == (True, True)


def test_a_download_is_taken_from_the_cluster_while_that_has_it(hook, tmp_path):
    job = {"name": "a", "command": "printf 'a\\0' > raw", "outputs": {"path": "raw", "download_to": "got"}}
    taker = [{"command": "head -c 1 raw", "inputs": one("raw")}]
    first = hook.run_stage("s", [job], FAST)
    second = hook.run_stage("s", [job | {"command": "printf 'b\\0' > raw"}], FAST | {"cleanup": "on_success"})
    assert [seen(run_after(each, hook, taker, FAST)) for each in (first, second)] == [[["a"]], [["b"]]]
    Path(first.job_statuses[0].work_dir, "raw").unlink()
    with pytest.raises(InvalidStage, match=r"has changed since its job ended: .*got/a/raw on this worker"):
        run_after(first, hook, taker, FAST)


def test_a_published_file_is_taken_after_cleanup_and_a_temporary_one_is_refused(hook, tmp_path):
    outputs = [{"path": "raw", "publish_to": tmp_path / "project"}, {"path": "note", "temporary": True}]
    jobs = [
        {"name": "a", "command": "printf 'a\\0' > raw; echo n > note", "outputs": outputs},
        {"command": "true", "inputs": {"job": "a", "source": "note"}},
    ]
    earlier = hook.run_stage("s", jobs, FAST | {"cleanup": "on_success"})
    taker = {"command": f"{LOOK}; echo spoilt > a/raw", "inputs": some()}
    assert seen(run_after(earlier, hook, [taker], FAST)) == [["a/raw 2 644"]]
    assert (tmp_path / "project/a/raw").read_bytes() == b"a\0"
    with pytest.raises(InvalidStage, match="temporary"):
        run_after(earlier, hook, [{"command": "true", "inputs": one("note", "a")}], FAST)


def test_a_stage_too_large_for_xcom_gives_its_files(hook, monkeypatch):
    monkeypatch.setattr(sizes, "MOST_LISTED", 2)
    jobs = [{"name": f"j{n}", "command": f"echo {n} > n", "outputs": "n"} for n in range(3)]
    policy = FAST | {"pack": {"cpus": 2}}
    earlier, cleaned = (hook.run_stage("s", jobs, policy | {"cleanup": each}) for each in ("never", "on_success"))
    assert earlier.job_statuses is None
    assert [job.files["n"]["location"] for job in hook.iter_results(cleaned.results_location)] == [None] * 3
    for each in (earlier, cleaned):
        assert seen(run_after(each, hook, [{"command": "cat */n", "inputs": some()}], FAST)) == [["0", "1", "2"]]


def test_the_worker_relays_between_clusters_and_only_there(hook, slurm, make_hook, monkeypatch):
    monkeypatch.setattr(relay, "_PIECE", 2**20)
    size = 40 * 2**20
    command = f"{MAKE}head -c {size} /dev/urandom > big; for n in $(seq 300); do echo $n > case/$n; done; md5sum big"
    taker = [{"command": "cd a; md5sum big; cat case/{1..300} | md5sum; stat -c '%a %Y' raw", "inputs": some()}]
    with Link(slurm.sshd.port) as link:
        there = make_hook(SlurmHook, {**slurm.connection(**QUICK), "port": link.port})
        earlier = there.run_stage("s", [maker("a", command=command, outputs=["big", "case", "raw"])], FAST)
        numbers = hashlib.md5("".join(f"{n}\n" for n in range(1, 301)).encode()).hexdigest()
        expected = [[earlier.job_statuses[0].stdout.strip(), f"{numbers}  -", "750 1100000000"]]

        assert seen(run_after(earlier, there, taker, FAST)) == expected
        assert sum(link.sent.values()) < 2**20

        link.cut_after(size // 2, "down")
        tracemalloc.start()
        try:
            assert seen(run_after(earlier, hook, taker, FAST)) == expected
            assert tracemalloc.get_traced_memory()[1] < size
        finally:
            tracemalloc.stop()
        assert (link.cuts, size < link.sent["down"] < 1.5 * size) == (1, True)


def test_a_worker_that_is_killed_in_mid_relay_leaves_no_partial_file(hook, slurm, make_hook, tmp_path):
    size = 64 * 2**20
    with Link(slurm.sshd.port, delay=0.05) as link:
        there = make_hook(SlurmHook, {**slurm.connection(**QUICK), "port": link.port})
        command = f"head -c {size} /dev/urandom > big; md5sum big"
        (made,) = there.run_stage("s", [{"command": command, "outputs": "big"}], FAST).job_statuses
        jobs = [{"command": "md5sum big", "inputs": made.files["big"]}]
        program = "from airflow_hpc_provider.hooks.local import LocalHook\n"
        program += f"LocalHook({hook.conn_id!r}, 'ledgers').run_stage('s', {jobs!r})"

        def arrived():
            # Unlike rglob, find goes on when a folder is renamed under it.
            found = subprocess.run(
                ["find", tmp_path / "w", "-type", "f", "-size", "+1M"], capture_output=True, text=True, check=False
            )
            return [Path(each) for each in found.stdout.splitlines()]

        with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as worker:
            try:
                wait_for(arrived, 100, interval=0.01)
                link.hang()
            finally:
                os.killpg(worker.pid, signal.SIGKILL)
        assert all(".part" in each.name for each in arrived())
        link.restore()
        assert seen(hook.run_stage("s", jobs, FAST)) == [[made.stdout.strip()]]
