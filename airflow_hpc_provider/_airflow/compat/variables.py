"""Airflow's Variables, straight from its database: those of every team, and none of a secrets backend."""

from collections.abc import Collection
from typing import NamedTuple

from airflow.models.variable import Variable
from sqlalchemy import delete, select

from airflow_hpc_provider._airflow.compat.database import in_pieces, new_session


class Row(NamedTuple):
    text: str
    team: str | None


def names(prefix: str) -> list[str]:
    with new_session() as session:
        return list(session.scalars(select(Variable.key).where(Variable.key.startswith(prefix, autoescape=True))))


def read(keys: Collection[str]) -> dict[str, Row]:
    with new_session() as session:
        queries = (select(Variable).where(Variable.key.in_(some)) for some in in_pieces(keys))
        return {row.key: Row(row.val or "", row.team_name) for query in queries for row in session.scalars(query)}


def add(key: str, text: str, description: str) -> None:
    """Raises if another process has been quicker."""
    with new_session() as session:
        session.add(Variable(key=key, val=text, description=description))


def remove_unless_changed(key: str, text: str) -> None:
    with new_session() as session:
        row = session.scalar(select(Variable).where(Variable.key == key))
        if row and row.val == text:
            session.execute(delete(Variable).where(Variable.key == key, Variable._val == row._val))
