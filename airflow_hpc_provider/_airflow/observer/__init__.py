"""Shows a stage in Airflow: in the task's log, in XCom for the HPC tab, and in metrics."""

from airflow_hpc_provider._airflow.observer.task import TaskObserver

__all__ = ["TaskObserver"]
