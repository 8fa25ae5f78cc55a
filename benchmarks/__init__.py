"""Times this provider beside its peers, on a throwaway Slurm. See docs/performance.md."""

import atexit
import os
import shutil
import tempfile

# Importing Airflow reads, and writes to, its home.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-home-")
os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)
