"""Extras that nothing would read."""

import json

import pytest

from airflow_hpc_provider._airflow.connections import endpoint_of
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
