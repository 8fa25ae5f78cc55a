"""Decides what to do next with a stage, and does it. Knows no scheduler by name, and no Airflow."""
