"""All that knows no Airflow."""
