"""Which Airflow this is."""

import airflow

SINCE_3_4 = tuple(map(int, airflow.__version__.split(".")[:2])) >= (3, 4)
