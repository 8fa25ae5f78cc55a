import asyncio
import copy
import functools
import time
from collections import Counter

import pytest
from airflow.sdk.execution_time.comms import SetXCom
from airflow.sdk.observability import stats

from airflow_hpc_provider._airflow.display.observer import TaskObserver
from airflow_hpc_provider._airflow.display.wording import moment
from airflow_hpc_provider._core.model.ledger import Try
from airflow_hpc_provider._core.model.observations import JobFiles, Observation
from airflow_hpc_provider.ui.link import JobPageLink
from tests.ui.scene import TASK, Scene

RUNNING, DONE, FAILED = Observation("running"), Observation("completed"), Observation("exit_code")
pytestmark = pytest.mark.usefixtures("xcom")


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


def stage_of(size, **options):
    return Scene([f"j{number}" for number in range(size)], **options).submit().worker()


@pytest.fixture
def sent(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(stats, "incr", lambda name, count, tags: counts.update({name: count}))
    monkeypatch.setattr(stats, "timing", lambda name, duration, tags: counts.update([name]))
    return counts


@in_a_loop
async def test_a_job_gets_one_line_for_each_change():
    scene, soon = stage_of(1), time.time() + 3600
    submitted = scene.ledger.submissions[0].submitted_at

    assert await scene.look({0: Observation("queued", note="others are ahead", started_at=soon)}) == [
        f"Job 'j0' (id 700) is queued: others are ahead. Expected to start at {moment(soon)}."
    ]
    assert await scene.look({0: Observation("queued", note="others are ahead", started_at=soon + 120)}) == []
    assert len(await scene.look({0: Observation("queued", note="others are ahead", started_at=soon + 7200)})) == 1
    started = Observation("running", started_at=submitted + 30)
    assert await scene.look({0: started}) == ["Job 'j0' (id 700) is running, after 30 s in the queue."]
    assert await scene.look({0: started}) == []
    assert await scene.look({0: Observation("queued", note="held")}) == ["Job 'j0' (id 700) is queued again: held."]
    assert await scene.look({0: Observation("lost", provisional=True, note="no record")}) == []
    assert await scene.look({0: Observation("out_of_memory", started_at=submitted, ended_at=submitted + 90)}) == [
        "Job 'j0' (id 700) ran out of memory after 1 min 30 s."
    ]


@in_a_loop
async def test_output_streams_in_whole_lines_and_a_restarted_trigger_repeats_none():
    scene = stage_of(1)
    printed = scene.cluster.printed
    printed[0, "stdout"] = "one\ntwo é".encode()[:-1]
    assert (await scene.look({0: RUNNING}))[1:] == ["stdout | one"]

    scene.start_trigger()
    assert await scene.look({0: RUNNING}) == []
    printed[0, "stdout"], printed[0, "stderr"] = "one\ntwo é\n10%\r100%\nno newline".encode(), b"\x1b[31mred\x1b[0m\n"
    assert await scene.look({0: RUNNING}) == ["stdout | two é", "stdout | 100%", "stderr | red"]
    last, ending = await scene.look({0: DONE})
    assert last == "stdout | no newline"
    assert ending.startswith("Job 'j0' (id 700) completed")


@in_a_loop
async def test_a_flood_of_output_is_cut_and_says_so():
    scene = stage_of(1)
    await scene.look({0: RUNNING})
    scene.cluster.printed[0, "stdout"] = b"123456789 abcde\n" * (2**16 + 2**12)

    notice, record = await scene.look({0: RUNNING})

    assert notice == "(1 MB of stdout skipped; the job's own log has it all)"
    assert record.splitlines() == ["stdout | 123456789 abcde"] * 2**12


@pytest.mark.parametrize("size", [1, 2])
@in_a_loop
async def test_names_and_output_cannot_open_or_close_a_fold(size):
    scene = Scene(["::group::%s", "other"][:size]).submit().worker()
    text = "::endgroup::\n::gro\x1b[0mup::x\n:::group::group::\n"
    scene.cluster.printed[0, "stderr"] = text.encode()

    lines = await scene.look(dict.fromkeys(range(size), FAILED)) + scene.end({0: JobFiles(stderr=text)})

    folds = [line[:9] for line in lines if "::group::" in line or "::endgroup::" in line]
    assert folds == ["::group::", "::endgrou"] * (1 if size == 1 else 2)
    assert not any("::group::" in line[1:] for line in lines)


@in_a_loop
async def test_a_stage_gets_a_progress_line_and_its_first_failures_folded(xcom):
    scene = stage_of(20)
    scene.cluster.printed.update({(slot, "stderr"): b"cause %d\n" % slot for slot in range(20)})
    looks = {**dict.fromkeys(range(20), Observation("queued", note="others are ahead")), 0: RUNNING, 1: DONE}
    assert await scene.look(looks) == [
        "1 of 20 jobs have ended (1 completed); 1 running, 18 queued. 18 queued in 700: others are ahead."
    ]

    lines = await scene.look({**looks, **dict.fromkeys(range(2, 10), FAILED)})

    assert lines[:3] == ["::group::Job 'j2' (id 700_3) exited with an error.", "stderr | cause 2", "::endgroup::"]
    assert lines.count("::endgroup::") == 5
    assert lines[-2].startswith("More jobs have failed")
    assert lines[-1].startswith("9 of 20 jobs have ended (1 completed, 8 failed); 1 running, 10 queued.")
    assert {each["slot"] for each in xcom.view()["board"]["outputs"] if each["tails"]} == {0, *range(2, 10)}
    assert xcom.values["stage_status"]["counts"] == {"completed": 1, "failed": 8, "running": 1, "queued": 10}


@in_a_loop
async def test_a_late_failure_has_its_code_and_stderr_at_once_and_keeps_them_when_the_task_is_stopped(xcom):
    scene = stage_of(5200)
    scene.cluster.left = {slot: JobFiles(42, stderr=f"cause {slot}", work_dir="/w") for slot in range(5100, 5160)}
    for _ in range(11):
        await scene.look(dict.fromkeys(range(5100), DONE), flush=False)
    await scene.look(dict.fromkeys(range(5100, 5160), FAILED))
    early = xcom.view()["early"]["5159"]
    assert (early["return_code"], early["message"], early["stderr"]) == (42, "exited with code 42", "cause 5159")

    scene.end()
    assert xcom.view()["details"][5159] == early


@in_a_loop
async def test_the_end_of_a_slice_is_no_failure():
    scene = stage_of(1, continue_on=[85])
    assert await scene.look({0: Observation("exit_code", code=85)}) == [
        "Job 'j0' (id 700) has ended slice 1, and goes on with the next."
    ]
    assert scene.submit(attempt=2).worker().log.take() == []


@in_a_loop
async def test_the_worker_logs_the_cause_of_a_retry_once():
    scene = stage_of(1, retry_max=1)
    scene.cluster.printed[0, "stderr"] = b"no licence\n"
    await scene.look({0: FAILED}, flush=False)
    await scene.trigger.hand_over()

    assert scene.submit(attempt=2).worker().log.take() == [
        "::group::Earlier: Job 'j0' (id 700) exited with an error.",
        "stderr | no licence",
        "::endgroup::",
    ]
    assert scene.worker().log.take() == []


@in_a_loop
async def test_a_look_that_finds_nothing_new_costs_no_line_and_no_request(xcom):
    scene = stage_of(10_000)
    await scene.look(dict.fromkeys(range(10_000), Observation("queued", note="others are ahead")))
    xcom.requests.clear()

    assert await scene.look(dict.fromkeys(range(10_000), Observation("queued", note="others are ahead"))) == []
    assert xcom.requests == []
    assert len(xcom.values["_hpc_live_1"]["view"]) < 120_000


@in_a_loop
async def test_quick_changes_share_a_write_and_the_last_is_not_lost(xcom):
    scene = stage_of(50)
    xcom.requests.clear()
    for slot in range(49):
        await scene.look({slot: DONE}, flush=False)
    async with asyncio.timeout(120):
        while xcom.values["stage_status"]["completed_jobs"] < 49:
            await asyncio.sleep(0.05)

    assert sum(isinstance(each, SetXCom) and each.key == "_hpc_live_1" for each in xcom.requests) < 10
    assert xcom.view()["board"]["rows"][0]["states"] == ["completed"] * 49 + [None]


@pytest.mark.parametrize("successor", ["turn", "try", "end"])
@pytest.mark.parametrize("racing", [False, True])
@in_a_loop
async def test_a_stale_trigger_spoils_nothing(xcom, successor, racing):
    scene = stage_of(2)
    stale = copy.copy(scene)
    stale.ledger = scene.ledger.model_copy(deep=True)
    before = dict(xcom.values)
    if successor == "try":
        scene.ledger.current = Try(number=2, opening=False)
    scene.ledger.submissions[0].end({0, 1} if successor == "end" else {0}, "completed")
    scene.end() if successor == "end" else scene.worker()
    after, view = dict(xcom.values), xcom.view()
    if racing:
        # The successor comes after the stale trigger has checked, and before it writes.
        def overtake(request):
            if isinstance(request, SetXCom):
                xcom.values, xcom.before = dict(after), lambda request: None

        xcom.values, xcom.before = before, overtake

    await stale.start_trigger().look({0: RUNNING, 1: RUNNING})

    assert xcom.values["stage_status"] == after["stage_status"]
    # Within one try the view is shared, and the next change mends it.
    assert xcom.view() == view or (racing and successor == "turn")


@in_a_loop
async def test_xcom_that_fails_costs_nothing_and_is_caught_up_with(xcom):
    scene = stage_of(2)

    def refuse(request):
        raise ConnectionError("the API server is away")

    xcom.before = refuse
    assert await scene.look({0: DONE, 1: RUNNING}) == ["1 of 2 jobs have ended (1 completed); 1 running."]
    xcom.before = lambda request: None
    assert await scene.look({1: RUNNING}) == []

    board = xcom.view()["board"]
    assert (board["roster"]["names"], board["rows"][0]["states"]) == (["j0", "j1"], ["completed", "running"])
    xcom.before = refuse
    await scene.look({1: DONE})
    assert scene.end()[0] == "Stage 'sweep' has ended: 2 completed."


@in_a_loop
async def test_an_outage_shows_until_the_next_look(xcom, sent):
    scene = stage_of(2)
    scene.trigger.outage(scene.ledger)
    await scene.trigger.flush()
    assert xcom.view()["board"]["outage_since"]
    assert sent["hpc.outages"] == 1

    await scene.look({})
    assert xcom.view()["board"]["outage_since"] is None


@in_a_loop
async def test_the_summary_sets_use_against_the_request(xcom):
    scene = stage_of(2)
    await scene.look({0: DONE, 1: DONE})
    at = scene.ledger.submissions[0].submitted_at
    remains = {
        0: JobFiles(started_at=at + 60, ended_at=at + 3660, cpu_seconds=7200, peak_memory_bytes=2**31, objectives=[1]),
        1: JobFiles(started_at=at + 180, ended_at=at + 7380, cpu_seconds=25200, peak_memory_bytes=2**32),
    }

    assert scene.end(remains) == [
        "Stage 'sweep' has ended: 2 completed.",
        "Queued: median 2 min, longest 3 min",
        "Running: median 1 h 30 min, longest 2 h",
        "Core-hours: 12.0",
        "CPU efficiency: 75% (9 h of CPU time in 12 h of core time)",
        "Peak memory: 4 GB of 8 GB requested (50%), in the fullest job",
    ]
    assert set(xcom.values) == {"_hpc_stage", "_hpc_brief", "stage_status"}
    first = xcom.view()["details"][0]
    assert (first["objectives"], first["cpu_efficiency"], first["memory_efficiency"]) == ("[1]", 0.5, 0.25)


@in_a_loop
async def test_each_ending_and_wait_is_counted_once_across_triggers_and_tries(sent):
    scene = stage_of(4)
    started = Observation("running", started_at=time.time())
    await scene.look(dict.fromkeys(range(4), started))
    await scene.look({0: DONE, 1: Observation("timeout")})
    await scene.start_trigger().look({2: started, 3: started})
    scene.ledger.current = Try(number=2, opening=False, adopted={2, 3})
    await scene.submit({1}, attempt=2).worker().look({1: started, 2: started, 3: started})
    await scene.look({1: DONE, 2: DONE, 3: DONE}, flush=False)
    await scene.trigger.hand_over()
    scene.end()

    assert sent == {
        "hpc.jobs_ended.completed": 4,
        "hpc.jobs_ended.timeout": 1,
        "hpc.queue_wait": 5,
        "hpc.poll_duration": 1,
    }


@pytest.mark.parametrize(
    ("template", "link"),
    [
        ("https://portal.invalid/job/{id}?x={y}", "https://portal.invalid/job/701?x={y}"),
        (None, ""),
        ("ftp://a/{id}", ""),
    ],
)
def test_the_link_leads_to_a_single_jobs_latest_attempt(template, link):
    scene = stage_of(1, job_url=template, retry_max=1)
    scene.ledger.submissions[0].end({0}, "exit_code")
    scene.submit(attempt=2).worker()

    assert JobPageLink().get_link(None, ti_key=type("Key", (), TASK)) == link


def test_a_stage_that_is_still_opening_shows_no_jobs_of_an_earlier_try(xcom):
    scene = Scene(["a", "b"]).submit()
    scene.ledger.current = Try(number=2)

    TaskObserver(scene.ledger, scene.log).waiting(scene)

    assert (xcom.view()["opening"], xcom.view()["board"]["roster"], scene.log) == (True, {}, [])
