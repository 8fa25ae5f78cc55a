"""The real engine and ledger, with a cluster and an Airflow in memory: `python -m tests.engine.simulation --help`.

A seed decides a whole `story`: its stage, its faults and their timing. `truth` judges it by what the payloads did.
"""
