"""Packed stages of over 50,000 jobs, whose manifest and results do not pass through Airflow."""
