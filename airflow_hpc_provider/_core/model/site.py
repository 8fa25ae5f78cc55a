"""A connection, as the layers below Airflow see it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from airflow_hpc_provider._core.model.specs import Encoding, Line, Seconds
from airflow_hpc_provider._core.model.validation import validated

_Settings = TypeVar("_Settings", bound="Settings")


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


# A connection's form and its URI both give a mapping as text.
FromJson = BeforeValidator(_from_json)


class Settings(BaseModel):
    """Some of a connection's extras. The others belong to another part; ``registry`` knows them all."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True)


def shown(default: object, label: str, description: str, **form: Any) -> Any:
    """A field that is on the connection's form. ``form`` may give its ``kind``, ``format`` and ``names``.

    The form uses the last name. Airflow hides a value by the words in its name, such as secret, token and proxy.
    """
    names = form.pop("names", None)
    alias = AliasChoices(*names) if names else None
    hidden = form.get("format") == "password"
    return Field(
        default, title=label, description=description, json_schema_extra=form, validation_alias=alias, repr=not hidden
    )


def _of_logs(encoding: str) -> str:
    if b"a+\\n\n".decode(encoding, "replace") != "a+\\n\n":
        raise ValueError(f"no shell writes its logs in {encoding}; set it on the outputs that are in it")
    return encoding


class Site(Settings):
    """The extras of every connection type."""

    job_defaults: Annotated[dict[str, Any], FromJson] = shown({}, "Job defaults", "JSON that every job starts from")
    min_poll_interval: Seconds = shown(2, "Minimum poll interval", "Seconds between scheduler queries, at least")
    outage_limit: Seconds = shown(24 * 3600, "Outage limit", "Seconds for which an outage is waited out")
    grace_period: Seconds = shown(60, "Grace period", "Seconds to wait for evidence that shows late")
    max_submitted: PositiveInt | None = shown(None, "Most submitted jobs", "The site's cap on your live jobs")
    encoding: Annotated[Encoding, AfterValidator(_of_logs)] | None = shown(
        None, "Encoding", "Of the logs and files that jobs write, such as gbk. Default: UTF-8"
    )
    cache_days: Annotated[float, Field(ge=0, le=36500)] = shown(
        7, "Cache days", "How long uploads are kept under work_dir after their last use; 0 keeps none"
    )
    build_on: Literal["login", "node"] = shown("login", "Build on", "Where environments are built: login or node")
    job_url: Line | None = shown(None, "Job page", "A link to each job's own page, with {id} for the scheduler's id")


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

    async def latest(self) -> "Endpoint":
        """As the connection is now, for a credential in it that has expired."""
        return self

    @property
    def fingerprint(self) -> str:
        """Equal for connections that reach the same cluster in the same way, whatever their ids."""
        fields = asdict(self)
        del fields["conn_id"]
        fields["extra"].pop("job_defaults", None)
        return hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()
