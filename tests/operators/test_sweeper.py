"""No job outlives its task, with no DAG installed. This Airflow has a team, and its triggerers have no home folder."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_hpc_provider.testing._daemon import Daemon
from tests.operators.scenes import Scene
from tests.operators.test_sweep_dag import SWEEP_DAG
from tests.rigs.airflow import AirflowRig

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]


class Deployment(AirflowRig):
    def __init__(self, folder):
        self.user, self.team_folder = folder / "user", folder / "red"
        bundles = [
            {
                "name": path.name,
                "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
                "kwargs": {"path": str(path)},
                "team_name": team,
            }
            for path, team in ((folder / "dags", None), (self.team_folder, "red"))
        ]
        for name in ("user/.ssh", "red", "dags", "nobody"):
            (folder / name).mkdir(parents=True)
        config = {
            "hpc.sweep_interval": 2,
            "core.multi_team": True,
            "core.plugins_folder": Path(__file__).parents[1] / "rigs/plugins",
            "dag_processor.dag_bundle_config_list": json.dumps(bundles),
        }
        super().__init__(folder / "dags", config=config, env={"HOME": str(self.user)})

    @contextlib.contextmanager
    def changed(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def hpc(self, *arguments):
        return json.loads(self.cli("hpc", *arguments, "--output", "json", check=False).stdout)

    def _spawn(self, name, *arguments):
        if name == "api-server":
            self.cli("teams", "create", "red")
        home = self.user.with_name("nobody") if arguments[0] == "triggerer" else self.user
        with self.changed("env", self.env | {"HOME": str(home)}):
            return super()._spawn(name, *arguments)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as rig:
        yield rig


@pytest.fixture
def make_scenes(deployment, slurm, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda count: [
            stack.enter_context(contextlib.closing(Scene(deployment, slurm, tmp_path))) for _ in range(count)
        ]


def test_the_worker_takes_the_watch_if_only_it_has_the_key(deployment, slurm, make_scenes):
    shutil.copy(slurm.sshd.key_file, deployment.user / ".ssh/id_ed25519")
    by_default, by_name = scenes = make_scenes(2)
    by_default.start(extras={"key_file": None})
    by_name.start(extras={"key_file": "~/.ssh/id_ed25519"})

    for scene, why in zip(scenes, ("rejected the login", "id_ed25519"), strict=True):
        scene.wait_for_log("but the triggerer cannot")
        (line,) = [line for line in scene.log().splitlines() if "but the triggerer cannot" in line]
        assert why in line
        scene.succeeds(a=1, b=1)


def test_ctrl_c_in_a_dag_test_cancels_its_jobs(deployment, make_scenes):
    (scene,) = make_scenes(1)
    scene.connect()
    scene.define()
    deployment.api("PATCH", f"/dags/{scene.name}", {"is_paused": True})
    command = [sys.executable, "-m", "airflow", "dags", "test", scene.name]

    with subprocess.Popen(
        command, env=deployment.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as test:
        assert any("2 running" in line for line in test.stdout)
        test.send_signal(signal.SIGINT)
        said = test.stdout.read()

    assert scene.live_jobs() == [], said


def test_jobs_of_ended_tasks_go_and_no_others(deployment, make_scenes, tmp_path):
    for triggerer in list(deployment.triggerers):
        triggerer.stop()
    marked, killed, deleted, gone, cleared, teams, spared, retrying, healthy = scenes = make_scenes(9)
    marked.start(policy={"pack": {"cpus": 2}})
    killed.start(deferrable=False)
    retrying.start("retry_delay=timedelta(hours=1)", deferrable=False, retries=1)
    spared.start(cancel_on_kill=False)
    for scene in (deleted, gone, cleared, healthy):
        scene.start()
    deployment.add_connection(teams.name, teams.connection() | {"team_name": "red"})
    deployment.api("POST", "/variables", {"key": "licence", "value": "of-the-red-team", "team_name": "red"})
    licensed = teams.job("b", setup='echo "$KEY"', secrets={"KEY": "var:licence"})
    with deployment.changed("dags_folder", deployment.team_folder):
        teams.define(jobs=[teams.job("a"), licensed])
    teams.trigger()
    deployment.write_dag("hpc_sweep.py", SWEEP_DAG)
    for scene in scenes:
        scene.wait_for_runs(a=1, b=1)
        scene.wait_for_state("running" if scene in (killed, retrying) else "deferred")

    # What cannot see the team's jobs says so.
    sweep = deployment.trigger("hpc_sweep")
    assert "give --team" in deployment.hpc("jobs", teams.name)["errors"][0]
    assert [job["dag_id"] for job in deployment.hpc("jobs", teams.name, "--team", "red")["jobs"]] == [teams.name]
    assert deployment.cli("hpc", "logs", teams.name, "b", "--team", "red").stdout == "***\n"
    assert deployment.wait_for_run(sweep) == "success"
    assert "1 task(s) of other teams" in deployment.log(sweep, "cancel_orphans")

    deployment.pause(cleared.name, deleted.name, gone.name)
    logins = healthy.link.connections
    for scene in (retrying, killed):
        deployment.kill_worker(scene.run, "stage")
    retrying.wait_for_state("up_for_retry")
    for scene in (spared, marked, teams):
        scene.mark("failed")
    cleared.clear()
    deployment.mark_run(deleted.run, "failed")
    deployment.api("DELETE", deleted.run.path)
    (deployment.dags_folder / f"{gone.name}.py").unlink()
    deployment.api("DELETE", f"/dags/{gone.name}")

    for scene in (marked, killed, deleted, gone, cleared, teams):
        scene.wait_until_no_jobs()
        assert any(scene.work_dir.iterdir())
    healthy.wait(
        lambda: not any(marked.name in each["value"] for each in deployment.api("GET", "/variables")["variables"])
    )
    assert [len(scene.live_jobs()) for scene in (spared, retrying, healthy)] == [2, 2, 2]
    assert healthy.link.connections == logins

    # A copy of the database, in which the healthy task has failed.
    with contextlib.closing(sqlite3.connect(deployment.home / "airflow.db")) as original:
        original.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    with contextlib.closing(sqlite3.connect(tmp_path / "copy.db")) as copy, copy:
        copy.execute("UPDATE task_instance SET state = 'failed' WHERE dag_id = ?", [healthy.name])
        copy.execute("UPDATE dag SET is_paused = 1")
    env = deployment.env | {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/copy.db?timeout=60"}
    command = [sys.executable, "-m", "airflow", "scheduler", "--skip-serve-logs"]
    with (
        contextlib.closing(Daemon(command, env=env, log=tmp_path / "copy.log")) as scheduler,
        deployment.changed("env", env),
    ):
        scheduler.wait_until(lambda: "Nothing shows that this Airflow submitted them" in scheduler.log.read_text())
        report = deployment.hpc("sweep", healthy.name, "--yes")
        assert (report["jobs"], "--inherited" in report["left_alone"][-1]["why"]) == ([], True)
        assert [job["dag_id"] for job in deployment.hpc("sweep", healthy.name, "--inherited")["jobs"]] == [healthy.name]
    assert len(healthy.live_jobs()) == 2
