import json

import pytest

from airflow_hpc_provider._airflow.task.defer_race import OUR_EXECUTOR


@pytest.fixture
def hpc(monkeypatch, capfd):
    """`hpc(connection, *arguments)` gives the exit code and standard output. The connection's id is `site`."""
    from airflow.cli.cli_parser import get_parser

    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", OUR_EXECUTOR)

    def run(connection, *arguments):
        monkeypatch.setenv("AIRFLOW_CONN_SITE", json.dumps(connection))
        capfd.readouterr()
        try:
            args = get_parser().parse_args(["hpc", *arguments])
            args.func(args)
        except SystemExit as ending:
            return ending.code, capfd.readouterr().out
        return 0, capfd.readouterr().out

    return run


@pytest.fixture
def check(hpc):
    """Gives the exit code and the checks by name."""

    def run(connection, *arguments):
        code, out = hpc(connection, "check", "site", "--output", "json", *arguments)
        report = json.loads(out)
        assert report["ok"] == (code == 0)
        assert all(each["remedy"] for each in report["checks"] if each["status"] in ("failed", "warning"))
        return code, {each["name"]: each for each in report["checks"]}

    return run


def not_ok(checks):
    return {name: each["status"] for name, each in checks.items() if each["status"] != "ok"}
