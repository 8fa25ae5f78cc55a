"""A connection, as the layers below Airflow see it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from airflow_hpc_provider._core.model.specs import Line, Seconds
from airflow_hpc_provider._core.model.validation import validated

_Settings = TypeVar("_Settings", bound="Settings")


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


# A connection's form and its URI both give a mapping as text.
FromJson = BeforeValidator(_from_json)


class Settings(BaseModel):
    """Some of a connection's extras. The others are ignored: they belong to another part, or provider."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


class Site(Settings):
    """The extras of every connection type."""

    job_defaults: Annotated[dict[str, Any], FromJson] = Field(default_factory=dict)
    min_poll_interval: Seconds = 2
    outage_limit: Seconds = 24 * 3600
    grace_period: Seconds = 60
    job_url: Line | None = None
    max_submitted: PositiveInt | None = None


@dataclass(frozen=True)
class Endpoint:
    conn_id: str | None = None
    host: str | None = None
    port: int | None = None
    login: str | None = None
    schema: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    def settings(self, model: type[_Settings]) -> _Settings:
        # Airflow's form saves an untouched field as null or as empty text.
        given = {key: value for key, value in self.extra.items() if value not in (None, "")}
        return validated(model, given, f"Connection {self.conn_id!r}")

    @property
    def fingerprint(self) -> str:
        """Equal for connections that reach the same cluster in the same way, whatever their ids."""
        fields = asdict(self)
        del fields["conn_id"]
        fields["extra"].pop("job_defaults", None)
        return hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()
