"""``python -m airflow_hpc_provider.demo``: runs an example DAG through a throwaway Airflow."""
