"""A connection's form in Chromium."""

import json

import pytest

from airflow_hpc_provider._airflow.compat.version import SINCE_3_4
from airflow_hpc_provider._core.model.site import Endpoint, Site
from airflow_hpc_provider._core.schedulers.bohrium.settings import BohriumSettings
from airflow_hpc_provider._core.transports.settings import SshSettings
from airflow_hpc_provider.exceptions import InvalidStage

pytestmark = [pytest.mark.xdist_group("own_airflow"), pytest.mark.timeout(900)]


@pytest.fixture
def edit(airflow, page):
    """Each change is text to type, a function of what the box shows, or None for a click. Gives what is saved."""

    def edit(conn_id, changes):
        page.goto(f"{airflow.url}/connections?name_pattern={conn_id}")
        page.get_by_role("row").filter(has_text=conn_id).get_by_role("button", name="Edit Connection").click()
        if not SINCE_3_4:
            page.get_by_role("button", name="Extra Fields", exact=True).click()
        for name, change in changes.items():
            field = page.locator(f"[name=element_{name}]")
            text = change(field.input_value()) if callable(change) else change
            field.click() if text is None else field.fill(text)
            field.press("Tab")
        with page.expect_response(lambda reply: reply.request.method == "PATCH") as saved:
            page.get_by_role("button", name="Save").click()
        return Endpoint(conn_id, extra=json.loads(saved.value.json()["extra"]))

    return edit


def test_numbers_json_and_lists_are_kept_as_typed(airflow, edit):
    lines = ["module load a,b", 'export A="x y"']
    stored = {"max_submitted": 5, "command_timeout": 60, "job_defaults": {"env": {"A": "1"}}, "login_setup": lines}
    airflow.add_connection("typed_a", {"conn_type": "slurm", "extra": stored})

    changes = {"max_submitted": "2k", "job_defaults": lambda text: text.replace('"1"', '"1",')}
    broken = edit("typed_a", changes)
    assert broken.extra == stored | {"max_submitted": "2k", "job_defaults": '{\n  "env": {\n    "A": "1",\n  }\n}'}
    with pytest.raises(InvalidStage, match=r"job_defaults: is not JSON .*line \d.*max_submitted: must be a whole"):
        broken.settings(Site)

    changes = {"max_submitted": "1,000", "command_timeout": "5m", "job_defaults": lambda text: text.replace(",", "")}
    mended = edit("typed_a", changes | {"login_setup": lambda text: text.replace("load", "add")})
    assert (mended.extra["job_defaults"], mended.settings(Site).max_submitted) == (stored["job_defaults"], 1000)
    assert mended.extra["login_setup"] == ["module add a,b", lines[1]]
    assert mended.settings(SshSettings).command_timeout == 300


def test_a_script_stays_text_and_machine_types_stay_apart(airflow, edit):
    airflow.add_connection("typed_b", {"conn_type": "pbs", "extra": {"login_setup": "one\ntwo"}})
    airflow.add_connection("typed_c", {"conn_type": "bohrium", "extra": {"machine_type": ["c2_m4_cpu", "c4_m8_cpu"]}})

    assert edit("typed_b", {"login_setup": lambda text: f"{text}\nthree"}).extra == {"login_setup": "one\ntwo\nthree"}
    saved = edit("typed_c", {"machine_type": lambda text: f"{text}, c8_m8_cpu"})
    assert saved.settings(BohriumSettings).machine_type == ("c2_m4_cpu", "c4_m8_cpu", "c8_m8_cpu")


def test_times_are_kept_and_only_secrets_are_hidden(airflow, edit):
    # Airflow's form shows only the fields that a stored connection has, unless it has none.
    airflow.add_connection("form_a", {"conn_type": "bohrium"})
    stored = {"grace_period": "10m", "outage_limit": 60, "oidc_file": None}
    airflow.add_connection("form_b", {"conn_type": "panda", "extra": stored})

    first = edit("form_a", {"outage_limit": "2h", "app_secret": "app-0123456789"}).extra
    assert (first["outage_limit"], first["app_secret"]) == ("2h", "***")
    second = edit("form_b", {"grace_period": None, "outage_limit": None, "oidc_file": "/run/panda/oidc"}).extra
    assert second == stored | {"oidc_file": "/run/panda/oidc"}
