"""`publish_to`, and `save_as` for both kinds of target."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from airflow_hpc_provider._core.model.specs import OutputSpec
from airflow_hpc_provider._core.staging.destinations import place_of
from airflow_hpc_provider.exceptions import HpcError, InvalidStage
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.operators.local import LocalOperator
from tests.compatibility.task import StateStore, context
from tests.contract.suite import FAST
from tests.files.trees import read, write

plain = pytest.mark.parametrize("policy", [FAST | {"poll_interval": 0.2}], ids=["plain"])


@pytest.fixture
def pub(tmp_path):
    return tmp_path / "проект [1]"


@pytest.fixture(params=["publish_to", "download_to"])
def job(request, pub):
    return lambda command, path="r", **more: {"command": command, "outputs": {"path": path, request.param: pub, **more}}


def publishing(pub, command, path="r", **more):
    return {"command": command, "outputs": {"path": path, "publish_to": pub, **more}}


@pytest.fixture
def cp(tmp_path, monkeypatch):
    """`cp(text)` puts shell text before each copy into a target."""

    def install(text):
        script = f'#!/bin/bash\nif [[ $* = *.drafts-* ]]; then\n{text}\nfi\nexec /bin/cp "$@"\n'
        write(tmp_path, {"bin/cp": script})
        (tmp_path / "bin/cp").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return install


@pytest.fixture
def task(hook, policy):
    """Tries of one task, or with `run` of another run's."""
    stores, tries = {}, {}

    def attempt(jobs, run="first", clear=False, **arguments):
        operator = LocalOperator(
            task_id="t", conn_id=hook.conn_id, jobs=jobs, deferrable=False, **{"policy": policy} | arguments
        )
        tries[run] = tries.get(run, 0) + 1
        given = context(operator, stores.setdefault(run, StateStore()), tries[run])
        given["ti"].run_id, given["ti"].max_tries = run, tries[run] if clear else 1
        return operator.execute(given)["job_statuses"]

    return attempt


def test_only_jobs_whose_final_verdict_is_completed_publish(run, pub):
    jobs = run(
        good=publishing(pub, "echo 1 > r"),
        fails=publishing(pub, "echo 2 > r; false"),
        unusable=publishing(pub, "echo '[3,' > r", format="json"),
        garbles=publishing(pub, "echo 4 > r; echo '{' > $HPC_OBJECTIVES"),
        void=publishing(pub, "echo 5 > r") | {"after": "garbles"},
    )

    assert read(pub) == {"good/r": "1\n"}
    assert (jobs["good"].outputs, jobs["good"].files["r"]["location"]) == ({"r": "1\n"}, f"{pub}/good/r")
    assert jobs["void"].reason == "upstream_failed"


def test_published_files_are_as_they_were_and_outlive_cleanup(run, pub, tmp_path, hook):
    pub.mkdir()
    group = 4242 if os.getuid() == 0 else os.getgroups()[-1]
    os.chown(pub, -1, group)
    pub.chmod(0o2775)
    make = "mkdir -p out/empty out/deep; printf '\\0' > 'out/deep/a [b] 名'; echo > $'out/-n\\nl'; chmod 600 out/deep/*"

    jobs = run({"cleanup": "on_success"}, **{"s/1": publishing(pub, f"{make}; touch -d @1500000000.5 out/*/*", "out")})

    place = pub / "s%2F1/out/deep/a [b] 名"
    status = place.stat()
    assert jobs["s/1"].outputs["out/deep/a [b] 名"] == {"location": str(place), "size": 1}
    assert jobs["s/1"].files["out/-n\nl"] == {"location": f"{pub}/s%2F1/out/-n\nl", "size": 1, "conn_id": hook.conn_id}
    assert (status.st_mode & 0o777, status.st_mtime, status.st_gid, status.st_nlink) == (0o600, 1500000000.5, group, 1)
    assert (pub / "s%2F1/out/empty").is_dir()
    assert not list(tmp_path.glob("w/s-*"))
    assert not list(pub.rglob(".drafts*"))


@plain
def test_save_as_names_files_folders_and_matches(run, job, pub):
    run(
        a=job("echo 1 > r", save_as="bam/{job}.bam"),
        b=job("mkdir -p x/out/in; echo 2 > x/out/in/f", "x/out", save_as="{job} {name}"),
        c=job("mkdir d; echo 3 > d/1.csv; echo 4 > d/2.csv", "d/*.csv", save_as="{name}"),
        **{"..": job("echo 5 > r", save_as="{job}/{job}"), ".airflow-hpc": job("echo 6 > r")},
    )

    assert read(pub) == {
        "bam/a.bam": "1\n",
        "b out/in/f": "2\n",
        "1.csv": "3\n",
        "2.csv": "4\n",
        "%2E%2E/%2E%2E": "5\n",
        "%2Eairflow-hpc/r": "6\n",
    }


@pytest.mark.parametrize("save_as", [".{name}/x", "{name}{name}/x", "{path}.", "{job}", "{job}{job}/{path}"])
@pytest.mark.parametrize("name", [".", "..", "../../x", "/etc", "é" * 200])
def test_no_name_leads_out_of_the_target(save_as, name):
    parts = place_of(OutputSpec(path=".", save_as=save_as, publish_to="p"), name, "f").path.split("/")

    assert all(part not in ("", "..") and len(part.encode()) <= 255 for part in parts)


@plain
def test_owners_are_remembered_whatever_the_names(run, job, pub):
    write(pub, {"all/mine": "the user's"})
    run(stage="first", a=job("mkdir out; echo 1 | tee out/mine out/x out/y", "out", save_as="all"))
    run(stage="first", a=job("mkdir out; echo 2 | tee out/mine out/x", "out", save_as="all"))
    assert read(pub) == {"all/mine": "2\n", "all/mine.~1~": "the user's", "all/x": "2\n"}

    with pytest.raises(HpcError, match="all/x belongs to job 'a' of stage 'first'"):
        run(stage="second", b=job("echo 3 > r", save_as="all/x"), c=job("echo 4 > r", save_as="all/z"))
    run(stage="second", b=job("echo 5 > r", save_as="all/x", overwrite=True))
    with pytest.raises(HpcError, match="all/x belongs to job 'b' of stage 'second'"):
        run(stage="first", a=job("mkdir out; echo 6 > out/x", "out", save_as="all"))

    assert read(pub) == {"all/mine": "2\n", "all/mine.~1~": "the user's", "all/x": "5\n", "all/z": "4\n"}


@plain
def test_matches_that_meet_at_one_name_lose_nothing(run, job, pub):
    with pytest.raises(HpcError, match=r"where job 'a' of stage 's' has a file too.*1 more job"):
        run(
            a=job("echo 1 > x.bam", "*.bam", save_as="{name}"),
            b=job("echo 2 > x.bam", "*.bam", save_as="{name}"),
            c=job("echo 3 | tee 1.bam 2.bam", "*.bam", save_as="{job}.bam"),
        )

    assert read(pub) == {"x.bam": "1\n"}


@plain
@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ([{"save_as": "../r"}], "is outside publish_to or download_to"),
        ([{"save_as": "/r"}], "is outside publish_to or download_to"),
        ([{"save_as": "{sample}.bam"}], r"choose from \{job\}, \{path\} and \{name\}"),
        ([{"save_as": "bam/"}], "names a folder"),
        ([{"save_as": "{job}", "publish_to": None}], "give one of those too"),
        ([{"publish_to": "s3://bucket/x"}], "give a URL as download_to"),
        ([{"publish_to": "/dev/null/x"}], "/dev/null is not a folder that you may write to"),
        ([{"save_as": "{name}"}], "Jobs 'a' and 'b' would both save an output at .*/r. Put"),
        ([{"save_as": "{job}"}, {"path": "s", "save_as": "{job}"}], "would save both 'r' and 's'"),
        ([{}, {"path": "*.x", "save_as": "b"}], "would both save"),
    ],
)
def test_what_cannot_be_delivered_is_refused_before_anything_is_sent(run, pub, tmp_path, outputs, words):
    job = {"command": "true", "outputs": [{"path": "r", "publish_to": pub} | each for each in outputs]}

    with pytest.raises(InvalidStage, match=words):
        run(a=job, b=job)
    assert not (tmp_path / "w").exists()


@plain
def test_a_kill_in_mid_copy_shows_no_part_and_the_job_does_not_run_again(task, pub, cp, trace, tmp_path):
    task([publishing(pub, "echo old > r")], run="before")
    # The copy gets as far as its limit on a file's size, and then the login's shell is killed.
    kill = f"""mkdir {tmp_path}/once 2>/dev/null && {{
        (ulimit -f 4; /bin/cp "$@"); cat '{pub}'/job_0/r > {tmp_path}/seen
        find '{pub}' -type f -size +1k > {tmp_path}/parts
        for ((p = PPID; p > 1 && p != {os.getpid()}; p = $(ps -o ppid= $p))); do all+=" $p"; done
        ((p == {os.getpid()})) && kill -KILL $all; exit 1
    }}"""
    cp(kill)

    task([publishing(pub, f"{trace.count}; seq 100000 > r")])

    assert (tmp_path / "seen").read_text() == "old\n"
    assert "/.airflow-hpc/.drafts-" in (tmp_path / "parts").read_text()
    assert (read(pub)["job_0/r"][-7:], list(read(pub)), trace.runs()) == ("100000\n", ["job_0/r"], ["job_0"])
    assert not list(pub.rglob(".drafts*"))


@plain
def test_a_full_quota_fails_the_task_and_its_retry_only_publishes(task, pub, cp, trace, policy, tmp_path):
    jobs, cleaning = [publishing(pub, f"{trace.count}; seq 100000 > r")], policy | {"cleanup": "on_success"}
    cp("trap '' XFSZ; ulimit -f 4")

    with pytest.raises(HpcError, match=r"Could not publish .*/work/r to .*File too large.* files stay in"):
        task(jobs, policy=cleaning)
    assert [each for each in pub.rglob("*") if each.is_file()] == []

    cp(":")
    (job,) = task(jobs, policy=cleaning)
    assert (Path(job["outputs"]["r"]["location"]).read_text()[-7:], trace.runs()) == ("100000\n", ["job_0"])


def test_a_copy_may_take_longer_than_command_timeout(make_hook, tmp_path, pub, cp):
    extra = {"work_dir": str(tmp_path / "w"), "min_poll_interval": 0.1, "command_timeout": 2}
    cp(f"echo >> {tmp_path}/copies; sleep 3")

    make_hook(LocalHook, {"conn_type": "local", "extra": extra}).run_stage("s", [publishing(pub, "echo 1 > r")], FAST)

    assert (read(pub), (tmp_path / "copies").read_text()) == ({"job_0/r": "1\n"}, "\n")


@plain
def test_publishing_across_file_systems(run, pub, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as far:
        assert Path(far).stat().st_dev != tmp_path.stat().st_dev
        pub.mkdir()
        (pub / "b").symlink_to(far)
        for text in ("1", "2"):
            run(a=publishing(far, f"echo {text} > r"), b=publishing(pub, f"mkdir o; echo {text} > o/s", "o"))

        assert read(far) == {"a/r": "2\n", "o/s": "2\n"}


def test_a_reused_job_is_published_again_only_if_it_is_missing(task, pub, trace):
    jobs = [publishing(pub, f"{trace.count}; echo {n} > r") for n in range(2)]
    task(jobs, reuse_completed="any_run")
    (pub / "job_0/r").unlink()
    kept = (pub / "job_1/r").stat().st_ino

    again = task(jobs, run="second", reuse_completed="any_run")

    assert [job["files"]["r"]["location"] for job in again] == [f"{pub}/job_0/r", f"{pub}/job_1/r"]
    assert (read(pub), (pub / "job_1/r").stat().st_ino) == ({"job_0/r": "0\n", "job_1/r": "1\n"}, kept)
    assert len(trace.runs()) == 2


@plain
@pytest.mark.parametrize("way", ["plain", "proposed", "cleaned up"])
def test_a_cleared_task_that_keeps_its_jobs_restores_a_missing_file(task, pub, trace, policy, way):
    jobs = [publishing(pub, f"{trace.count}; echo 1 > r")]
    arguments = {"reuse_completed": True, "clear": True}
    arguments |= {"propose": lambda _: []} if way == "proposed" else {}
    arguments |= {"policy": policy | {"cleanup": "on_success"}} if way == "cleaned up" else {}
    task(jobs, **arguments)
    task(jobs, **arguments)
    (pub / "job_0/r").unlink()

    task(jobs, **arguments)

    assert (read(pub), len(trace.runs())) == ({"job_0/r": "1\n"}, 2 if way == "cleaned up" else 1)


@plain
def test_a_retry_finds_what_was_published_though_the_site_has_purged_the_jobs_own(task, pub, tmp_path):
    jobs = [publishing(pub, "echo 1 > r"), {"command": '[ "$HPC_ATTEMPT" = 2 ]'}]
    with pytest.raises(HpcError):
        task(jobs)
    subprocess.run(["find", tmp_path / "w", "-name", "r", "-delete"], check=True)

    first, _ = task(jobs)

    assert (first["status"], first["attempts"], first["outputs"]) == ("completed", 1, {"r": "1\n"})
