"""The commands and their arguments. Airflow imports this for every command, so it imports little."""

from typing import Any


def commands() -> list[Any]:
    return []
