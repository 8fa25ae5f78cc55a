"""Extras that nothing would read, and those that a form leaves as they were typed."""

import json

import pytest

from airflow_hpc_provider._airflow.connections import endpoint_of
from airflow_hpc_provider._core.model.faults import WrongExtra
from airflow_hpc_provider._core.model.site import Endpoint, Site, kind_of
from airflow_hpc_provider._core.registry import SCHEDULERS
from airflow_hpc_provider._core.transports.settings import SshSettings
from airflow_hpc_provider._provider import get_provider_info
from airflow_hpc_provider.exceptions import InvalidStage
from airflow_hpc_provider.hooks.base import BaseHpcHook


@pytest.fixture
def read(monkeypatch):
    def read(conn_type, extra, used_by=None):
        monkeypatch.setenv("AIRFLOW_CONN_SITE", json.dumps({"conn_type": conn_type, "extra": extra}))
        return endpoint_of(BaseHpcHook._class_for(used_by or conn_type), "site").extra

    return read


@pytest.mark.parametrize(
    ("conn_type", "used_by", "key", "meant"),
    [
        ("slurm", "slurm", "workdir", "work_dir"),
        ("pbs", "pbs", "KEY_FILE", "key_file"),
        ("slurm", "slurm", "proxy_jump", "jump_host"),
        ("ssh", "slurm", "proxy_jump", "jump_host"),
        ("bohrium", "bohrium", "app_key", "app_secret"),
        ("panda", "panda", "token_file", "oidc_file"),
        ("panda", "panda", "proxy_file", "x509_file"),
    ],
)
def test_an_unknown_extra_is_refused_with_the_name_that_was_meant(read, conn_type, used_by, key, meant):
    with pytest.raises(InvalidStage, match=rf"'{key}' \(did you mean '{meant}'\?\).* are: .*outage_limit") as caught:
        read(conn_type, {key: "hunter2"}, used_by)
    assert "hunter2" not in str(caught.value)


def test_another_schedulers_extra_counts_only_when_that_scheduler_uses_the_connection(read):
    assert read("slurm", {"cpus": 2, "cluster": "a"}, "local")
    with pytest.raises(InvalidStage, match="'cpus'"):
        read("slurm", {"cpus": 2})


def test_the_ssh_providers_extras_are_taken(read):
    own = {"cmd_timeout": 10, "timeout": 5, "compress": "false", "passphrase": "x", "ignore_hostkey_verification": True}
    assert read("slurm", own) == own
    assert read("ssh", own | {"anything": 1}, "slurm")


def test_what_the_form_leaves_of_other_types_is_passed_over(read):
    forms = [each["conn-fields"] for each in get_provider_info()["connection-types"]]
    blanks = {"boolean": False, "object": {}, "string": ""}
    left = {name: blanks.get(field["schema"]["type"][0]) for form in forms for name, field in form.items()}
    assert read("slurm", left | {"keyfile_dict": None})


@pytest.mark.parametrize("entry", get_provider_info()["connection-types"], ids=lambda entry: entry["connection-type"])
def test_every_number_and_mapping_is_kept_as_typed_and_refused_if_unclear(read, entry):
    name, form = entry["connection-type"], entry["conn-fields"]
    unclear = {
        int: (["2k", "1.000", "1,5", "0,100"], "whole number"),
        float: (["1,5", "1,000", "1,5h"], "comma"),
        dict: (['{"a": "hunter2",}', "{'a': 1}"], r"is not JSON \(.*line 1 column"),
    }
    for key, info in (field for model in (Site, *SCHEDULERS[name].settings) for field in model.model_fields.items()):
        if kind_of(info) in unclear and key != "disabled_algorithms":
            assert "string" in form[key]["schema"]["type"]
            assert ("such as 10m" in form[key]["description"]) == (kind_of(info) is float and key != "cache_days")
            texts, cause = unclear[kind_of(info)]
            for text in texts:
                with pytest.raises(WrongExtra, match=f"{key}: .*{cause}") as caught:
                    read(name, {key: text, **({} if key == "outage_limit" else {"outage_limit": "2h"})})
                assert "hunter2" not in str(caught.value)
                # So long a live stage waits for it to be mended.
                assert caught.value.outage_limit == (86400 if key == "outage_limit" else 7200)


@pytest.mark.parametrize("text", ["1000", "1,000", " 1 000 ", "1\u202f000", "1_000", "1000.0"])
def test_a_whole_number_may_be_in_groups(text):
    assert Endpoint(extra={"max_submitted": text}).settings(Site).max_submitted == 1000


@pytest.mark.parametrize(("conn_type", "key"), [("slurm", "login_setup"), ("panda", "init_env")])
def test_a_broken_list_of_lines_is_not_run_as_a_script(read, conn_type, key):
    with pytest.raises(InvalidStage, match=f"{key}: is not JSON"):
        read(conn_type, {key: '[\n  "module load a"\n  "module load b"\n]'})


@pytest.mark.parametrize(
    ("text", "lines"),
    [('["a, b", "c"]', ("a, b", "c")), ('[ "$A" ] || b', ('[ "$A" ] || b',)), ("[[ -e a ]]\nb", ("[[ -e a ]]\nb",))],
)
def test_a_shells_test_is_not_taken_for_a_list(text, lines):
    assert Endpoint(extra={"login_setup": text}).settings(SshSettings).login_setup == lines
