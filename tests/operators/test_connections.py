"""Connections that stop working while jobs run, under a real Airflow on a real Slurm."""

import contextlib
import re

import pytest

from tests.operators.scenes import MARKS, Scene, side_by_side
from tests.rigs.authority import SAID, Authority
from tests.rigs.slurm import SlurmRig

pytestmark = MARKS


@pytest.mark.parametrize("deferrable", [True, False])
@side_by_side
def test_wrong_extra_is_waited_out_by_a_worker_that_has_live_jobs(scene, deferrable):
    jobs = [scene.job("a"), scene.job("b", '[ "$HPC_ATTEMPT" = 2 ]')]
    scene.start(jobs=jobs, policy={"retry_max": 1}, deferrable=deferrable, retries=int(not deferrable))
    scene.wait_for_runs(a=1, b=1)
    scene.wait_until_watched() if deferrable else scene.wait_for_looks(1)
    scene.connect(job_defaults="{broken") if deferrable else scene.connect(proxy_jump="gate")
    scene.release("b") if deferrable else scene.worker().kill()
    scene.wait_for_log("job_defaults: is not JSON" if deferrable else "(did you mean 'jump_host'?)")
    assert scene.live_jobs()
    scene.connect()
    scene.succeeds(tries=1 if deferrable else 2, a=1, b=2)


@pytest.mark.parametrize("transport", ["ssh", "openssh"])
@side_by_side
def test_certificate_expires_before_the_task_and_while_it_is_deferred(scene, transport):
    ca = Authority(scene.own_sshd(), scene.folder)
    ca.sign(-60)
    ca.down()
    scene.start(extras={"transport": transport, "key_file": str(ca.key), "renew_command": ca.command()})
    scene.wait_for_log("Its renew_command exited with code 3")
    scene.wait_for_state("deferred")
    ca.sign(3600)
    scene.wait_for_runs(a=1, b=1)
    scene.wait_for_looks(2)
    ca.sign(-30)
    scene.link.cut()
    scene.wait(lambda: len(set(re.findall(r"expired at (.*?) UTC", scene.log()))) == 2, "the second expiry in the log")
    ca.down(False)
    scene.succeeds(a=1, b=1)
    assert SAID not in scene.log()


def test_unknown_extra_is_waited_out_by_a_new_triggerer(busy_airflow, new_scene):
    kept, marked = scenes = new_scene(), new_scene()
    for scene in scenes:
        scene.start()
    for scene in scenes:
        scene.wait_for_runs(a=1, b=1)
        scene.wait_until_watched()
        scene.connect(proxy_jump="gate")
    busy_airflow.triggerers[0].stop()
    busy_airflow.start_triggerer()
    for scene in scenes:
        scene.wait_for_log("(did you mean 'jump_host'?)")
        scene.wait_for_state("deferred")
        assert len(scene.live_jobs()) == 2
    marked.mark("failed")
    marked.wait_for_log("must go")
    for scene in scenes:
        scene.connect()
    kept.succeeds(a=1, b=1)
    marked.wait_until_no_jobs()


def test_rest_token_that_expires_while_the_task_is_deferred_is_waited_for(busy_airflow, tmp_path):
    with SlurmRig(rest=True) as slurm, contextlib.closing(Scene(busy_airflow, slurm, tmp_path)) as scene:
        token, command = tmp_path / "token", slurm.connection()["extra"]["token_command"]
        token.write_text(f"{command} lifespan=4")
        scene.start(extras={"rest_url": slurm.proxy.url, "token_command": f". {token}"})
        scene.wait_for_runs(a=1, b=1)
        scene.wait_until_watched()
        token.write_text("exit 3")
        scene.wait_for_log("Its token_command exited with code 3")
        scene.wait_for_state("deferred")
        token.write_text(command)
        scene.succeeds(a=1, b=1)
        assert "eyJ" not in scene.log()
        assert scene.faults.calls() == []
