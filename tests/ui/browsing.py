"""Starts Chromium, and finds the way about Airflow's pages."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=top.pwned=1><b id=bold>"
_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server", *_QUIET])


def signed_in(browser, airflow, **options):
    """A browser context with the administrator's session."""
    context = browser.new_context(color_scheme="light", **options)
    context.set_default_timeout(240_000)
    token = airflow.http.headers["Authorization"].removeprefix("Bearer ")
    context.add_cookies([{"name": "_token", "value": token, "url": f"{airflow.url}/"}])
    return context


def open_tab(page, airflow, run, task, *, by_its_link=False):
    """Going straight to its address spares drawing the task's log first."""
    address = f"{airflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task}"
    page.goto(address if by_its_link else f"{address}/plugin/hpc")
    if by_its_link:
        # Airflow 3.4 moves the tabs that do not fit into a menu.
        page.set_viewport_size({"width": 1920, "height": 1100})
        page.locator("a[title=HPC][href*='/tasks/']").click()
    return page.frame_locator("iframe[title=HPC]")


def names(tab):
    return tab.locator("#rows [role=row] > :first-child")


def cells(tab, name):
    return tab.locator("#rows [role=row]").filter(has=tab.get_by_role("gridcell", name=name, exact=True))
