"""Every use of Airflow that is not public. tests/operators/test_compat.py fails when Airflow moves one."""
