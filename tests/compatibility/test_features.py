"""All that `features.py` has stored is read whole, and used."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from airflow_hpc_provider._airflow.state_store import TaskStore
from airflow_hpc_provider._core.engine.state.store import load_ledger, restore_pack_options
from airflow_hpc_provider._core.engine.watch import trigger_event
from airflow_hpc_provider._core.model.ledger import Ledger
from airflow_hpc_provider._core.model.site import Endpoint
from airflow_hpc_provider._core.staging import environments, job_index, secret_references
from airflow_hpc_provider._core.transports.local import LocalTransport
from airflow_hpc_provider.exceptions import HpcError
from tests.compatibility import features, stages
from tests.compatibility.task import StateStore, context


@pytest.fixture
def site(tmp_path, monkeypatch):
    features.enter(tmp_path / "site", monkeypatch)
    return tmp_path / "site"


@pytest.fixture
def ended(site):
    """The result. What root had recorded is now this account's."""
    stored = stages.put_back(site, "ended", features.SAMPLES)
    for folder in list(site.glob("work/.*-0")):
        folder.rename(folder.with_name(f"{folder.name[:-1]}{os.getuid()}"))
    return stored["result"]


def test_a_search_goes_on_with_its_ledger_logs_reports_and_orders(site):
    store = StateStore(stages.put_back(site, "searching", features.SAMPLES)["state_store"])
    assert Ledger.load(store["hpc.ledger"]).dump() == store["hpc.ledger"]
    before, operator = stages.runs(site), features.search(deferrable=False)

    result = operator.execute_complete(context(operator, store), trigger_event.NOTHING)

    assert [(job["name"], job["reason"], job["objectives"], job["attempts"]) for job in result["job_statuses"]] == [
        ("part_good", None, None, 1),
        ("part_bad", "exit_code", None, 2),
        ("part_slow", "pruned", {"loss": 9}, 1),
        ("joint", None, 21, 1),
        ("unwanted", "cancelled", None, 0),
    ]
    assert json.loads((site / "reported").read_text()) == {"part_slow": [{"loss": 9}], "joint": [{"step": 1}]}
    assert stages.runs(site) == before


def test_a_packed_stage_gives_the_values_and_attempts_that_its_allocations_left(site):
    store = StateStore(stages.put_back(site, "packed", features.SAMPLES)["state_store"])
    assert Ledger.load(store["hpc.ledger"]).dump() == store["hpc.ledger"]
    operator = features.packed(deferrable=False)

    *calls, flaky = operator.execute_complete(context(operator, store), trigger_event.NOTHING)["job_statuses"]

    assert [(job["objectives"], job["attempts"]) for job in (*calls, flaky)] == [(0, 1), (1, 1), (4, 1), (21, 2)]
    assert (flaky["stdout"], flaky["outputs"]) == ("said 2\n", {"half": "21\n"})
    assert [(each["reason"], each["nodes"]) for each in flaky["history"]] == [("exit_code", ["localhost"])]
    assert stages.runs(site) == ["flaky", "flaky"]


def test_a_packs_options_come_back_from_their_encrypted_key():
    stored = StateStore(json.loads((features.SAMPLES / "pack-options.json").read_text()))
    store = TaskStore(stored, lambda: Fernet("A" * 43 + "="))
    ledger = load_ledger(store)
    restore_pack_options(store, ledger)
    assert (ledger.rules.pack.options, ledger.dump()) == ({"comment": "s3cret"}, stored["hpc.ledger"])


def test_a_stage_folder_lists_its_results_jobs_and_secrets(site, ended):
    listed = stages.hook_at(site).iter_results(ended["results_location"])
    assert [job.model_dump(mode="json") for job in listed] == ended["job_statuses"]

    root, shell = str(Path(ended["results_location"]).parents[1]), LocalTransport(Endpoint())
    slots = [asyncio.run(job_index.slots_of(shell, [root], job["name"]))[root] for job in ended["job_statuses"]]
    assert slots == [0, 1, 2]
    assert Path(asyncio.run(job_index.logs_of(shell, root, 0, "stdout"))[1].path).read_text() == "said\n"
    assert asyncio.run(secret_references.read(shell, root)) == ["conn:vault.password"]


def test_another_task_reuses_a_job_that_was_offered(site, ended):
    result = features.run("other", [features.delivering(site, setting=())], reuse_completed="any_task")

    (job,) = result["job_statuses"]
    assert (job["stage_id"], job["outputs"]) == (ended["job_statuses"][0]["stage_id"], {"out.txt": "first 3145728\n"})
    assert stages.runs(site) == ["delivering"]


def test_the_owner_replaces_its_deliveries_with_an_input_from_the_cache(site, ended):
    (piece,) = (each for each in site.glob("work/.inputs-*/**/*") if each.is_file() and each.stat().st_size > 1024**2)
    with piece.open("rb") as cached:
        result = features.run("maker", [features.delivering(site, "second")], "second")
        blobs = Path(result["results_location"]).parents[1] / "blobs"
        assert os.fstat(cached.fileno()).st_ino in [each.stat().st_ino for each in blobs.iterdir()]

    for target in ("download_to", "publish_to"):
        # A file with no known owner would have left a backup.
        assert [each.read_text() for each in (site / target / "delivering").iterdir()] == ["second 3145728\n"]


@pytest.mark.parametrize("target", ["download_to", "publish_to"])
def test_another_task_cannot_replace_a_delivery(site, ended, target):
    with pytest.raises(HpcError, match="maker"):
        features.run("other", [features.delivering(site, "second", [target])])
    assert (site / target / "delivering/out.txt").read_text() == "first 3145728\n"


def shown(value):
    return repr(value)


def test_a_function_receives_a_pickled_value(site, ended):
    job = {"function": shown, "params": {"value": ended["job_statuses"][2]["objectives"]}, "python": features.PYTHON}
    assert features.run("taker", [job])["job_statuses"][0]["objectives"] == "{(1, 2): Fraction(1, 3)}"


def test_a_built_environment_is_listed_and_taken(site, ended):
    (build,) = site.glob("work/.environments-*/*/1")
    assert [each.path for each in asyncio.run(environments.stored(LocalTransport(Endpoint()), "work"))] == [str(build)]
    # Its folder is named for the platform too. A build here gives that name, and the sample then takes its place.
    content, sample = build.parent.name.rpartition("-")[0], build.parent.rename(site / "sample")
    features.run("first", [features.packaged(site)])
    (home,) = site.glob(f"work/.environments-*/{content}-*")
    home.rename(site / "fresh")
    sample.rename(home)
    # The files that hold the site's path have changed their sizes with it.
    subprocess.run("xargs -0 stat -c %s <../files | cksum >../sum", shell=True, cwd=home / "1/env", check=True)

    (job,) = features.run("second", [features.packaged(site)])["job_statuses"]

    assert (job["packages"], job["stdout"]) == tuple(ended["job_statuses"][1][key] for key in ("packages", "stdout"))
    assert sorted(each.name for each in home.iterdir()) == ["1", "1.by"]
