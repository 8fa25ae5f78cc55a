"""Finds the way about Airflow's pages."""


def open_tab(page, airflow, run, task):
    page.goto(f"{airflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/{task}")
    page.locator("a[href$='/plugin/hpc']").click()
    return page.frame_locator("iframe[title=HPC]")


def names(tab):
    return tab.locator("#rows [role=row] > :first-child")
