"""``airflow hpc``."""
