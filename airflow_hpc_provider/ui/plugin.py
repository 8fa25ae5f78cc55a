"""The Airflow plugin."""

from airflow.plugins_manager import AirflowPlugin


class HpcPlugin(AirflowPlugin):
    name = "hpc"
