"""Reads what jobs name on Airflow's side (scripts, functions, inputs) and freezes it into a manifest."""
