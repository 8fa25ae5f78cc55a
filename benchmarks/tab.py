"""The HPC tab and page in Chromium, while a stage of a million jobs runs."""

import contextlib
import statistics
import time

from benchmarks.tables import judged, table
from tests.rigs.airflow import AirflowRig
from tests.rigs.slurm import SlurmRig
from tests.rigs.waiting import wait_for
from tests.ui.browsing import chromium, signed_in

_JOBS, _ROUNDS = 1_000_000, 5
_DAG = f"""
from airflow.sdk import DAG
from airflow_hpc_provider.operators.slurm import SlurmOperator


def many():
    yield {{"name": "bad", "command": "exit 3"}}
    yield from ({{"name": f"dock.{{n}}", "command": "sleep 3600"}} for n in range(1, {_JOBS}))


with DAG("screening"):
    SlurmOperator(task_id="screen", conn_id="cluster", jobs_from=many, policy={{"pack": {{"cpus": 2}}}})
"""
_TARGETS = {"The tab's first screen": 2, "A filter": 1, "The next page": 1, "A search": 1, "The HPC page": 2}
_SHOWS = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"
_FIRST_NAME = "#rows [role=row] > :first-child"


def tab():
    with _running_stage() as (airflow, run), chromium() as browser:
        rounds = [_round(browser, airflow, run) for _ in range(_ROUNDS)]
    return table(
        ["Seconds, with 1,000,000 jobs", "Median", "Longest"],
        *(
            [f"**{title}**, at most {most}", judged(statistics.median(times), most=most), f"{max(times):.2f}"]
            for (title, most), times in zip(_TARGETS.items(), zip(*rounds, strict=True), strict=True)
        ),
    )


@contextlib.contextmanager
def _running_stage():
    with SlurmRig(wrapped=False) as cluster, AirflowRig(connections={"cluster": cluster.connection()}) as airflow:
        airflow.write_dag("screening.py", _DAG)
        run = airflow.trigger("screening")
        airflow.wait_for_task(run, "screen", "deferred", timeout=900)
        airflow.wait_until_watched(run, "screen")
        wait_for(lambda: airflow.xcom(run, "screen", "stage_status")["counts"].get("running") == 2, 240, interval=1)
        yield airflow, run


def _round(browser, airflow, run):
    """The seconds for each of `_TARGETS`, in a browser that has nothing in its cache."""
    with signed_in(browser, airflow, viewport={"width": 1280, "height": 800}, bypass_csp=True) as context:
        page = context.new_page()

        def seconds(control, *expected, typed=None):
            control.wait_for()
            began = time.monotonic()
            control.fill(typed) if typed else control.dispatch_event("click")
            frame = page.wait_for_selector("iframe[title=HPC]").content_frame()
            for each in expected:
                frame.wait_for_function(_SHOWS, arg=each)
            return time.monotonic() - began

        page.goto(f"{airflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/screen", wait_until="networkidle")
        inside = page.frame_locator("iframe[title=HPC]")
        found = sum("98765" in str(n) for n in range(_JOBS))
        times = [
            seconds(page.locator("a[href$='/plugin/hpc']"), (_FIRST_NAME, "bad"), ("#rows", "dock.3")),
            seconds(inside.locator("#states button", has_text="queued"), (_FIRST_NAME, "dock.3")),
            seconds(inside.get_by_label("Next page"), (_FIRST_NAME, "dock.203")),
            seconds(
                inside.get_by_label("Search jobs"),
                ("#shown", f"{found} of"),
                ("#rows", "dock.198765"),
                typed="98765",
            ),
        ]
        page.goto(f"{airflow.url}/dags", wait_until="networkidle")
        return [*times, seconds(page.get_by_role("link", name="HPC", exact=True), ("#live", "screening.screen"))]
