"""Executors, for Airflow's ``[core] executor`` setting."""
