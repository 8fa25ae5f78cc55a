"""A delivered result is never damaged."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from airflow.sdk import ObjectStoragePath
from airflow.sdk.io import attach

from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.staging.delivery import Arrival, Delivery
from airflow_hpc_provider._core.staging.delivery import deliver as delivering
from airflow_hpc_provider._core.staging.destinations import place_of
from airflow_hpc_provider._core.staging.download_target import DownloadTarget
from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context
from tests.files.trees import read, write

TASK = {"dag_id": "d", "task_id": "t", "run_id": "monday", "map_index": 0}


def job(command, path="r", **more):
    return {"command": command, "outputs": {"path": path, "download_to": "got", **more}}


def test_a_failed_job_leaves_a_good_download_alone(run):
    run(a=job("seq 2 > r"))
    failed = run(a=job("nosuchtool > r"))["a"]
    broken = run(a=job("echo '[1,' > r", format="json"))["a"]

    assert read("got") == {"a/r": "1\n2\n", "a.failed/r": "[1,\n"}
    assert failed.outputs == {"r": {"location": str(Path("got/a.failed/r").absolute()), "size": 0}}
    assert broken.reason == "bad_output"


def test_a_job_that_ran_on_a_result_which_turns_out_unusable_replaces_nothing(run):
    def chain(objectives):
        child = job("cp v r") | {"inputs": {"job": "p", "source": "v"}}
        return run(p={"command": f"echo '{objectives}' | tee v > $HPC_OBJECTIVES"}, c=child)

    chain("1")
    assert chain("[1,")["c"].reason == "upstream_failed"
    assert read("got/c") == {"r": "1\n"}


def test_a_folder_is_the_second_runs_but_keeps_the_users_files(run):
    run(a=job("mkdir -p out/deep; for n in 1 2 3 deep/4; do echo old > out/$n; done", "out"))
    write("got/a/out", {"notes": "mine", "3": "edited"})

    run(a=job("mkdir out; echo new > out/1", "out"))

    assert read("got") == {"a/out/1": "new\n", "a/out/3": "edited", "a/out/notes": "mine"}
    assert not Path("got/a/out/deep").exists()


def test_modes_times_and_empty_folders_come_back(run):
    command = "mkdir -p out/empty; echo > out/key; echo > out/tool; chmod 600 out/key; chmod 700 out/tool out/empty"
    run(a=job(f"{command}; touch -d @1500000000.5 out/*", "out"))

    found = {each.name: (each.stat().st_mode & 0o777, each.stat().st_mtime) for each in Path("got/a/out").iterdir()}
    assert found == {"key": (0o600, 1500000000.5), "tool": (0o700, 1500000000.5), "empty": (0o700, 1500000000.5)}


def test_anothers_delivery_fails_and_keeps_its_files_on_the_cluster(run, tmp_path):
    run({"cleanup": "on_success"}, "first", a=job("echo 1 > r"))

    with pytest.raises(HpcError, match="belongs to job 'a' of stage 'first'") as error:
        run({"cleanup": "on_success"}, "second", a=job("echo 2 > r"), b=job("echo 3 > r"))

    assert read("got") == {"a/r": "1\n", "b/r": "3\n"}
    assert read(str(error.value).rpartition("files stay in ")[2].removesuffix(".")) == {"r": "2\n"}
    run(stage="second", a=job("echo 4 > r", overwrite=True))
    assert read("got") == {"a/r": "4\n", "b/r": "3\n"}


def test_a_task_whose_delivery_fails_still_pushes_its_values(hook, run, policy):
    run(a=job("echo 1 > r"))
    jobs = [{"name": "a", **job("echo 5 > $HPC_OBJECTIVES; echo 2 > r")}]
    operator, pushed = LocalOperator(task_id="t", conn_id=hook.conn_id, jobs=jobs, policy=policy, deferrable=False), {}
    given = context(operator, StateStore())
    given["ti"].xcom_push = pushed.__setitem__

    with pytest.raises(HpcError, match="belongs to job 'a' of stage 's'"):
        operator.execute(given)

    (status,) = pushed["return_value"]["job_statuses"]
    assert (status["objectives"], Path(status["outputs"]["r"]["location"]).read_text()) == (5, "2\n")
    assert read("got") == {"a/r": "1\n"}


@pytest.fixture(params=["folder", "store"])
def target(request, tmp_path):
    attach("memory", fs=fsspec.filesystem("memory"))
    return tmp_path if request.param == "folder" else ObjectStoragePath(f"memory://bucket/{uuid.uuid4().hex}")


async def bring(folder, text, path, sender):
    target, delivery = DownloadTarget(folder), Delivery(sender, "job", "token")
    with target.writing(draft := target.new_draft(), None, None) as file:
        file.write(text.encode())
    place = place_of(OutputSpec(path=path), "job", path)
    delivery.files[place.path] = Arrival(place, overwrites=False, draft=draft)
    await delivering(target, [delivery])
    target.discard()
    return delivery.problem


def deliver(folder, text, path="r[1]", **changes):
    """Returns why it could not."""
    return asyncio.run(bring(folder, text, path, TASK | changes))


def held(target):
    return {each.name: each.read_text() for each in (target / "job").iterdir()}


def test_only_the_same_job_replaces_its_file(target):
    deliver(target, "first")
    for other in ({"map_index": 1}, {"task_id": "u"}, {"dag_id": "e"}):
        assert "job 'job' of task 'd.t' (map index 0)" in deliver(target, "other", **other)
    deliver(target, "beside", "s", map_index=1)
    deliver(target, "retry")
    deliver(target, "next day", run_id="tuesday", map_index=5)

    assert held(target) == {"r[1]": "next day", "s": "beside"}


def test_a_file_with_no_recorded_owner_is_backed_up(target):
    (target / "job").mkdir(parents=True)
    (target / "job/r[1]").write_text("theirs")
    deliver(target, "ours")
    (target / "job/r[1]").write_text("edited")
    deliver(target, "again")

    assert held(target) == {"r[1]": "again", "r[1].~1~": "theirs", "r[1].~2~": "edited"}


def test_of_mapped_tasks_that_deliver_at_once_one_has_the_file(tmp_path):
    def attempt(index):
        return None if deliver(tmp_path, str(index), map_index=index) else str(index)

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(attempt, range(6)))

    assert held(tmp_path) == {"r[1]": winner}
