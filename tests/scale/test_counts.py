"""What large stages, and many tasks, cost the cluster."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from airflow_hpc_provider._airflow import portal
from airflow_hpc_provider._core.engine.decide.progress import progress_of
from airflow_hpc_provider._core.engine.state.store import FolderStore, save_ledger
from airflow_hpc_provider._core.engine.watch.trigger_event import event_of, take_event
from airflow_hpc_provider._core.staging.files import RemoteFiles
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.slurm import SlurmHook
from tests.conftest import QUICK
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for
from tests.scale import stages
from tests.scale.conftest import in_a_triggerer, until

SMALL = 16_000


def size(value):
    return len(json.dumps(value))


def test_a_thousand_commands_take_one_login_and_one_sbatch(slurm, make_hook, round_trips):
    make_hook(SlurmHook, stages.on_down(slurm)).submit_stage("sweep", stages.waiting_jobs(1000))

    assert len(slurm.live_jobs()) == 1000
    assert (slurm.logins(), len(slurm.faults.calls("sbatch"))) == (1, 1)
    assert 1 <= len(round_trips) <= 5


def test_ten_thousand_jobs_from_submitting_to_collecting(slurm, make_hook, round_trips):
    hook = make_hook(SlurmHook, stages.on_down(slurm))
    stage_id = hook.submit_stage("sweep", stages.waiting_jobs(10_000))

    assert len(slurm.live_jobs()) == 10_000
    assert (slurm.logins(), len(slurm.faults.calls("sbatch"))) == (1, 10)
    assert len(round_trips) <= 5

    ledger = stages.ledger_of(hook, stage_id)
    trigger = stages.trigger_for(ledger)
    stages.complete_as_replicas(slurm, ledger)
    round_trips.clear()
    event = in_a_triggerer(stages.first_event(trigger))
    take_event(ledger, event)
    save_ledger(FolderStore(hook.state_dir / stage_id), ledger)
    result = hook.get_stage_results(stage_id)

    assert result.success
    assert [job.objectives for job in result.job_statuses] == [0] * 10_000
    assert len(round_trips) <= 20
    assert max(size(ledger.dump()), size(trigger.serialize()), size(event)) < SMALL
    assert sum(len(job.stdout or "") + len(job.stderr or "") for job in result.job_statuses) <= 2**20


def test_ledger_and_event_stay_small_when_endings_are_scattered(slurm, make_hook):
    hook = make_hook(SlurmHook, stages.on_down(slurm))
    ledger = stages.ledger_of(hook, hook.submit_stage("sweep", stages.waiting_jobs(10_000)))
    for submission in ledger.submissions:
        for slot in submission.slots:
            # Squares modulo a prime, which fall into no pattern that would compress.
            kind = slot * slot % 10_007 % 4
            if kind == 3:
                submission.running.add(slot)
            else:
                submission.ended.setdefault(("completed", "exit_code", "timeout")[kind], set()).add(slot)

    event = event_of(ledger, {submission.token for submission in ledger.submissions}, None)
    assert max(size(ledger.dump()), size(stages.trigger_for(ledger).serialize()), size(event)) < SMALL


def test_a_thousand_triggers_share_one_connection_and_one_squeue(slurm, make_hook):
    floor = 1.5
    hook = make_hook(SlurmHook, stages.on_down(slurm, min_poll_interval=floor))
    stage_id = hook.submit_stage("one", stages.waiting_jobs(1), {"poll_interval": 0.1})
    ledgers = stages.clones(slurm, stages.ledger_of(hook, stage_id), 1000)
    logins = slurm.logins()

    async def watch():
        tasks = await stages.start_all(map(stages.trigger_for, ledgers))
        await until(lambda: len(slurm.faults.calls("squeue")) >= 3)
        assert not any(task.done() for task in tasks)
        await asyncio.to_thread(slurm.run, "scancel", "--partition=down")
        before = len(slurm.faults.calls("squeue"))
        return await asyncio.gather(*tasks), before

    events, before = in_a_triggerer(watch())

    for ledger, event in zip(ledgers, events, strict=True):
        take_event(ledger, event)
        assert progress_of(ledger).ended == {"cancelled": {0}}
    queries = slurm.faults.calls("squeue")
    assert slurm.logins() == logins + 1
    assert len(queries) - before <= 3
    assert min(later.time - earlier.time for earlier, later in pairwise(queries)) >= floor
    assert not slurm.faults.calls("sacct")


def test_sacct_is_asked_once_for_all_that_have_left_the_queue(accounted_slurm, make_hook):
    slurm = accounted_slurm
    hook = make_hook(SlurmHook, stages.on_down(slurm))
    stage_id = hook.submit_stage("one", stages.waiting_jobs(1), {"poll_interval": 1})
    ledgers = stages.clones(slurm, stages.ledger_of(hook, stage_id), 30)
    ids = ",".join(ledger.submissions[0].native_id for ledger in ledgers)
    slurm.run("scancel", "--partition=down")
    # The history may learn of a job's end before it learns its name.
    wait_for(lambda: slurm.run("sacct", "-nP", "-j", ids, "-o", "State,JobName").count("|clone-") == 30)
    wait_for(lambda: slurm.run("sacct", "-nP", "-j", ids, "-o", "State").count("CANCELLED") == 30)
    slurm.faults.rewrite("squeue", "/CANCELLED/d", times=None)

    looks = portal.run(hook._watcher.scheduler.poll(ledgers))

    assert [look[0].state for look in looks] == ["cancelled"] * 30
    assert (len(slurm.faults.calls("squeue")), len(slurm.faults.calls("sacct"))) == (1, 1)


def test_two_hundred_tasks_log_in_at_once_and_none_fails(slurm, make_hook):
    hooks = [make_hook(SlurmHook, stages.on_down(slurm)) for _ in range(200)]

    def task(hook):
        try:
            return hook.submit_stage("mapped", stages.waiting_jobs(1))
        finally:
            hook._close()

    with ThreadPoolExecutor(200) as pool:
        stage_ids = set(pool.map(task, hooks))

    assert len(stage_ids) == len(slurm.live_jobs()) == len(slurm.faults.calls("sbatch")) == 200


def test_max_concurrent_holds_across_arrays_and_a_straggler_leaves_no_slot_empty(make_hook, tmp_path):
    # A job counts itself in, and waits until its turn is over. The first has the last turn.
    def job(number):
        wait = f"until [ -e {tmp_path}/go-{number} ]; do sleep 0.1; done"
        return {"command": f"cd {tmp_path}; touch in-{number}; ls in-* | wc -l >>counts; {wait}; rm in-{number}"}

    def inside():
        hook.check_stage_status(stage_id)
        return {int(path.name[3:]) for path in tmp_path.glob("in-*")}

    with SlurmRig(config=["MaxArraySize=5"]) as slurm:
        hook = make_hook(SlurmHook, slurm.connection(**QUICK))
        stage_id = hook.submit_stage("sweep", list(map(job, range(12))), {"max_concurrent": 3})
        left = set(range(12))
        while left:
            running = wait_for(lambda: len(now := inside() & left) == min(3, len(left)) and now, message=inside)
            assert 0 in running
            for number in running - {0} or running:
                (tmp_path / f"go-{number}").touch()
                left.remove(number)
        wait_for(lambda: hook.check_stage_status(stage_id).status == "completed")
        assert len(slurm.faults.calls("sbatch")) == 3

    assert max(map(int, (tmp_path / "counts").read_text().split())) == 3


def test_a_cycle_reads_files_only_for_the_jobs_that_have_just_ended(slurm, make_hook, monkeypatch):
    hook = make_hook(SlurmHook, stages.on_down(slurm, **QUICK))
    stage_id = hook.submit_stage("sweep", stages.waiting_jobs(3000))
    array = stages.ledger_of(hook, stage_id).submissions[0].native_id
    paths, real = [], RemoteFiles.read

    async def read(self, reads, **more):
        reads = list(reads)
        paths.extend(each.path for each in reads)
        return await real(self, reads, **more)

    def reads_until(ended):
        paths.clear()
        polls = len(slurm.faults.calls("squeue"))
        wait_for(
            lambda: (
                hook.check_stage_status(stage_id).completed_jobs == ended
                and len(slurm.faults.calls("squeue")) >= polls + 3
            )
        )
        return len(paths)

    monkeypatch.setattr(RemoteFiles, "read", read)
    assert reads_until(0) == 0
    for elements, ended, changed in [("1-20", 20, 20), ("21-22", 22, 2)]:
        slurm.run("scontrol", "update", f"JobId={array}_[{elements}]", "Partition=batch")
        assert changed <= reads_until(ended) <= 6 * changed
    assert reads_until(22) == 0


def test_a_gigabyte_of_output_costs_no_more_than_a_megabyte(slurm, make_hook, round_trips):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))
    costs = []
    for name, length in [("mega", 2**20), ("giga", 2**30)]:
        round_trips.clear()
        # The log is sparse, to spare the disk.
        command = f"truncate -s {length} /dev/stdout; yes $HPC_JOB_NAME | head -c 100000 >>/dev/stdout; exit 3"
        result = hook.run_stage("loud", [{"name": name, "command": command}])
        (job,) = result.job_statuses
        assert job.stdout.endswith(f"{name}\n")
        assert Path(job.work_dir).with_name("1.out").stat().st_size > length
        costs.append((max(len(reply.out) for reply in round_trips if reply and name.encode() in reply.out), result))

    (small_reply, small), (large_reply, large) = costs
    assert large_reply <= small_reply + 200
    assert len(large.model_dump_json()) <= len(small.model_dump_json()) + 200 < 2 * SMALL


def test_a_stage_past_the_limit_is_refused_before_any_login(slurm, make_hook):
    # These jobs are invalid too, so the refusal has come before any was read.
    with pytest.raises(InvalidStage, match="at most 50,000 jobs, and this one has 50,001"):
        make_hook(SlurmHook, slurm.connection()).submit_stage("sweep", [{}] * 50_001)
    assert slurm.logins() == 0


def test_a_job_that_succeeds_leaves_only_its_folders_its_record_and_what_it_wrote(slurm, make_hook):
    hook = make_hook(SlurmHook, slurm.connection(**QUICK))
    jobs = [{"command": "true"}, {"command": "echo hi"}, {"command": "false"}]

    root = Path(hook.run_stage("s", jobs, {"poll_interval": 0.5}).job_statuses[0].work_dir).parents[2]

    left = [sorted(path.name for path in (root / "jobs" / slot).iterdir()) for slot in "012"]
    assert left == [["work"], ["1.out", "work"], ["1.err", "1.out", "1.params.json", "1.payload", "work"]]
    assert [path.name for path in root.glob("tokens/*/*.log")] == ["3.log"]
    assert sorted(path.name for path in root.glob("tokens/*/ends/*")) == ["1", "2", "3"]
