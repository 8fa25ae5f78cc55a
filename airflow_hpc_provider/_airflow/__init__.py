"""The parts of the Airflow layer that users do not import."""
