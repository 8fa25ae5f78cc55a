"""`requirements` and `conda`, with the real installers."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_hpc_provider._airflow.cli import sweep
from airflow_hpc_provider._core.engine.steps import building
from airflow_hpc_provider.exceptions import HpcError, StageTimeout
from airflow_hpc_provider.hooks.local import LocalHook
from airflow_hpc_provider.testing._daemon import reserve_port
from tests.environments.conftest import POLICY
from tests.environments.index import PASSWORD, wheel
from tests.rigs import apptainer
from tests.rigs.waiting import wait_for

ALPHA = "alpha-1.0-py3-none-any.whl"
INSTALLER = "cat $VIRTUAL_ENV/lib/*/site-packages/alpha-*/INSTALLER"


def versions():
    import sys

    import alpha

    return [alpha.VERSION, sys.version_info[1]]


@pytest.fixture
def nowhere():
    """An index that refuses connections."""
    with contextlib.ExitStack() as stack:
        yield f"http://127.0.0.1:{reserve_port(stack)}/simple"


def test_every_kind_of_job_runs_in_the_environment_that_pip_has_built_once(site):
    Path("requirements.txt").write_text("alpha<2  # the old one\n")
    Path("job.py").write_text("#!/usr/bin/env python3\nimport alpha; alpha.main()\n")
    hidden = site.folder / "module"
    hidden.mkdir()
    (hidden / "alpha.py").write_text("raise SystemExit('a module of the site')")
    shared = {"python": site.old_python, "setup": f"export PYTHONPATH={hidden}"}
    jobs = [
        {"function": versions, "requirements": ["Alpha < 2"], **shared},
        {"command": f"alpha; {INSTALLER}", "requirements": "requirements.txt", **shared},
        {"script": "job.py", "requirements": ["requirements.txt"], **shared},
        {"command": "! touch $VIRTUAL_ENV/lib/new 2>/dev/null", "requirements": "alpha<2", **shared},
        {"command": 'echo "[$VIRTUAL_ENV]"'},
    ]
    hook = site.hook()
    for policy in (POLICY, POLICY | {"pack": {"cpus": 2}, "cleanup": "on_success"}):
        result = hook.run_stage("s", jobs, policy)
        assert result.success, result.error_message
        first, *rest = result.job_statuses
        assert (first.objectives, [each.stdout for each in rest]) == (["1.0", 6], ["1.0\npip\n", "1.0\n", "", "[]\n"])
        assert first.packages["python"].startswith("3.6.")
        assert {"alpha": "1.0", "beta": "0.5", "backport": "0.5"}.items() <= first.packages.items()
        assert rest[-1].packages is None
    assert (site.index.downloads[ALPHA], len(site.builds())) == (1, 1)


def test_twenty_stages_at_once_build_it_once_and_another_content_or_python_has_its_own(site):
    hooks, job = [site.hook("uv") for _ in range(20)], {"command": f"alpha; {INSTALLER}", "requirements": "alpha==1.0"}
    site.index.flowing.clear()
    with ThreadPoolExecutor(20) as pool:
        running = [pool.submit(site.run, hook, **job) for hook in hooks]
        wait_for(lambda: len(list(site.work_dir.glob("*/environments/*.build/platform"))) == 20, 90)
        site.index.flowing.set()
        assert {each.result().stdout.strip() for each in running} == {"1.0\nuv"}
    assert ([each.name for each in site.builds()], len(list(site.work_dir.glob(".environments-*/*/*.by")))) == (
        ["1"],
        1,
    )

    assert site.run(hooks[0], **job | {"requirements": "alpha==2.0"}).packages["alpha"] == "2.0"
    assert site.run(hooks[0], **job | {"python": site.old_python}).packages["python"].startswith("3.6")
    assert len(site.builds()) == 3
    wait_for(lambda: not site.processes())


def test_a_killed_build_is_begun_again_and_a_long_one_does_not_trip_command_timeout(site, monkeypatch):
    monkeypatch.setattr(building, "_PATIENCE", 1)
    site.index.flowing.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(site.run, site.hook("uv", command_timeout=3), command="alpha", requirements="alpha==1.0")
        assert site.index.is_asked.wait(60)
        (process,) = site.work_dir.glob("*/environments/*.build/process")
        os.kill(int(process.read_text().split()[1]), signal.SIGKILL)
        wait_for(lambda: list(site.work_dir.glob(".environments-*/*/2")))
        time.sleep(3.5)
        assert list(site.work_dir.glob("*/tokens/*")) == []
        site.index.flowing.set()
        assert running.result().stdout == "1.0\n"
    assert [each.name for each in site.work_dir.glob(".environments-*/*/[0-9]")] == ["2"]


@pytest.mark.parametrize("build_on", ["login", "node"])
def test_a_cancelled_stage_leaves_no_build_running(site, monkeypatch, build_on):
    monkeypatch.setattr(building, "_PATIENCE", 1)
    site.index.flowing.clear()
    with pytest.raises(StageTimeout):
        site.hook("uv", build_on=build_on).run_stage(
            "s", [{"command": ":", "requirements": "alpha"}], POLICY, timeout=4
        )
    assert list(site.work_dir.glob("*/environments/*.build/process"))
    wait_for(lambda: not site.processes(), 20)
    assert site.builds() == []


def test_a_half_purged_environment_is_never_used(site):
    def purge():
        (package := next(site.builds()[-1].glob("env/lib/*/site-packages/beta"))).chmod(0o755)
        (package / "__init__.py").unlink()

    hook, job = site.hook("uv"), {"command": "beta", "requirements": "alpha"}
    site.run(hook, **job)
    purge()
    assert site.run(hook, **job).stdout == "0.5\n"
    assert [each.name for each in site.builds()] == ["1", "2"]

    # While the job waits.
    first = {"name": "first", "command": f"until [ -e {site.folder}/go ]; do sleep 0.05; done"}
    stage = hook.submit_stage("waits", [first, {**job, "command": "echo ran"}], POLICY | {"max_concurrent": 1})
    assert [each.path for each in sweep.unused_environments(hook._watcher, [], 0)] == [str(site.builds()[0])]
    purge()
    (site.folder / "go").touch()
    late = list(hook.as_completed(stage))[-1]
    assert (late.status, late.stdout) == ("failed", "")
    assert "has lost files since it was built" in late.message


def test_a_failed_build_fails_the_stage_before_any_job_with_the_installers_words(site):
    jobs = [{"command": f"touch {site.home}/ran"}, {"name": "needy", "command": ":", "requirements": "alpha==3"}]
    with pytest.raises(HpcError, match=r"(?s)environment of job 'needy' failed.*no version of alpha==3"):
        site.hook("uv").run_stage("s", jobs, POLICY)
    for change, message in [
        ({"python": "python9"}, "There is no python9 on .* name it in python"),
        ({"setup": "cat my-input"}, "(?s)my-input: No such file.*setup too, in an empty folder"),
        ({"setup": "kill -KILL 0"}, "was killed 3 times.*set build_on"),
        ({"requirements": None, "conda": "env.yml"}, "There is no micromamba, mamba or conda"),
    ]:
        Path("env.yml").write_text("dependencies: [tool]")
        with pytest.raises(HpcError, match=message):
            site.hook().submit_stage("s", [jobs[1] | change], POLICY)
    assert (list(site.home.glob("ran")), list(site.work_dir.glob(".environments-*/*/[0-9]"))) == ([], [])


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_an_indexs_password_stays_out_of_logs_names_and_ledgers(site, monkeypatch, tmp_path, caplog, installer):
    monkeypatch.setenv("AIRFLOW_VAR_INDEX", PASSWORD)
    hook, private = site.hook(installer, index=f"{site.index.url}/empty"), site.index.private
    job = {"command": "beta", "python": site.old_python if installer == "pip" else "python3"}
    literal = {"requirements": [f"--index-url {private(PASSWORD)}", "beta"]}
    secret = {"requirements": [f"-i {private('${TOKEN}')}", "beta"], "secrets": {"TOKEN": "var:index"}}
    errors = []
    for way in (literal, secret):
        with pytest.raises(HpcError) as caught:
            site.run(hook, **job | way | {"setup": f"echo token $TOKEN {private(PASSWORD)}; false"})
        errors.append(str(caught.value))
    assert site.run(hook, **job | secret).stdout == "0.5\n"
    assert site.run(hook, **job | literal).stdout == "0.5\n"

    assert "http://***@127.0.0.1" in errors[0]
    assert len(site.builds()) == 1
    kept = [*(tmp_path / "ledgers").rglob("*"), *site.builds()[0].rglob("*"), *site.work_dir.glob("*/secrets/*")]
    texts = [*errors, caplog.text, *map(str, site.work_dir.rglob("*"))]
    texts += (each.read_bytes().decode("latin-1") for each in kept if each.is_file() and not each.is_symlink())
    assert [each[:200] for each in texts if PASSWORD in each] == []


@pytest.mark.parametrize("build_on", ["login", "node"])
def test_with_no_index_in_reach_the_worker_sends_wheels_for_the_clusters_python(site, nowhere, build_on):
    name, content = wheel("own", "0.1", ["native"])
    Path(name).write_bytes(content)
    old = build_on == "login"
    hook = site.hook("uv", index=nowhere, build_on=build_on)
    job = {"command": "alpha; own; native", "requirements": ["alpha==1.0", name]}
    job |= {"python": site.old_python} if old else {"command": "alpha", "requirements": "alpha==1.0"}
    status = site.run(hook, **job)
    assert status.stdout == ("1.0\n0.1\n3.6\n" if old else "1.0\n")
    assert ("backport" in status.packages) == old
    if not old:
        with pytest.raises(HpcError, match=r"(?s)worker could not download.*alpha==3"):
            site.run(hook, command=":", requirements="alpha==3")


def test_a_new_password_in_a_variable_needs_no_new_environment(site):
    hook = site.hook("uv")
    for password in (PASSWORD, "the-next-one"):
        site.run(hook, command="beta", requirements="beta", env={"UV_DEFAULT_INDEX": site.index.private(password)})
    assert len(site.builds()) == 1


def test_a_build_on_a_node_is_a_job_once_and_no_part_of_the_result(site):
    hook = site.hook("uv", build_on="node")
    job = {"command": "alpha", "requirements": "alpha", "setup": f"echo $HPC_LOCAL_ID >> {site.home}/places"}
    # The jobs' time limit is not for the build.
    job["setup"] += '; [ "$HPC_STEP" != install ] || sleep 3.2'
    for policy, tokens in (({"max_concurrent": 1, "timeout_sec": 3}, 2), ({"pack": {"cpus": 1}}, 1)):
        status = site.run(hook, policy, **job)
        assert (status.stdout, status.attempts, status.packages["alpha"]) == ("2.0\n", 1, "2.0")
        (folder,) = site.work_dir.glob(f"s-{status.stage_id[:12]}")
        assert len(list(folder.glob("tokens/*"))) == tokens
    assert "" not in (site.home / "places").read_text().splitlines()


def test_jobs_that_are_proposed_later_get_their_environment_and_it_counts_in_reuse(site):
    def propose(progress):
        return [] if progress.ended[1:] or progress.live else [{"command": "alpha", "requirements": "alpha==1.0"}]

    hook = site.hook("uv")
    result = hook.run_stage("s", [{"command": "echo plain"}], POLICY, propose=propose)
    assert [each.stdout for each in result.job_statuses] == ["plain\n", "1.0\n"]

    def run(*requirements):
        job = {"name": "j", "command": "echo $$", "requirements": requirements}
        (status,) = hook.run_stage("r", [job], POLICY, reuse_completed="any_task").job_statuses
        return status.stdout, status.packages["alpha"]

    first = run("alpha==1.0", "beta")
    assert run("Beta", "alpha == 1.0") == first
    assert run("alpha==2.0", "beta")[1] == "2.0"


@pytest.mark.parametrize("installer", ["micromamba", "conda/bin"])
def test_a_conda_environment_is_built_and_activated(site, installer):
    channels = f"channels:\n  - {site.index.channel}\n"
    Path("env.yml").write_text(f"name: mine\n{channels}dependencies:\n  - tool=1.10\nvariables:\n  COLOUR: it's $red\n")
    status = site.run(site.hook(installer), command="tool", conda="env.yml")
    assert (status.stdout, status.packages) == ("tool yes it's $red\n", {"tool": "1.10"})
    assert [each for each in site.builds()[0].glob("env/bin/tool") if each.stat().st_nlink > 1] == []


def test_an_environment_is_built_and_used_in_the_jobs_container(programs, index, make_hook, tmp_path):
    hook = make_hook(
        LocalHook, {"conn_type": "local", "extra": {"work_dir": str(tmp_path / "w"), "login_shell": False}}
    )
    folders = ",".join(each for each in ("/usr", "/lib", "/lib64", str(programs)) if Path(each).exists())
    # This Python is only in the container.
    env = {**apptainer.ENV, "APPTAINER_BIND": f"{folders},{programs}/old:/opt/inside", "PIP_INDEX_URL": index.url}
    shared = {"resources": {"image": apptainer.tiny_image(tmp_path)}, "python": "/opt/inside/bin/python"}
    shared |= {"env": env | {"PIP_CONFIG_FILE": os.devnull}, "setup": f"PATH={apptainer.BIN}:$PATH"}
    shared["requirements"] = "alpha==1.0"
    jobs = [{"function": versions, **shared}, {"command": "alpha; ls /in-container", **shared}]
    for policy in (POLICY, POLICY | {"pack": {"cpus": 1}}):
        result = hook.run_stage("s", jobs, policy)
        assert result.success, result.error_message
        assert (result.job_statuses[0].objectives, result.job_statuses[1].stdout) == (
            ["1.0", 6],
            "1.0\n/in-container\n",
        )
    assert index.downloads[ALPHA] == 1
