"""A connection, as the layers below Airflow see it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from airflow_hpc_provider._core.model.field_types import Encoding, Line, Seconds
from airflow_hpc_provider._core.model.validation import validated

_Settings = TypeVar("_Settings", bound="Settings")


def _from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not JSON ({error}). Correct it; names and text need double quotes") from None


def _from_listing(value: object) -> object:
    """No shell line begins like a JSON list."""
    return _from_json(value) if isinstance(value, str) and re.match(r'\s*\[(?:"|[ \t]*\r?\n)', value) else value


def _whole(text: str) -> str:
    # To some, 1.000 is a thousand.
    if not re.fullmatch(r"[+-]?(?:[\d_]+(?:\.0)?|[1-9]\d{0,2}(?:[,\s]\d{3})+)", text.strip()):
        raise ValueError("must be a whole number in digits, such as 2000 or 2,000")
    return re.sub(r"[,\s]", "", text)


def kind_of(info: FieldInfo) -> Any:
    """``bool``, ``int``, ``float``, ``dict``, or else ``str``, which a size is too."""

    def of(annotation: Any) -> Any:
        origin, inner = get_origin(annotation) or annotation, get_args(annotation)
        return origin if origin in (bool, int, float, dict) else of(inner[0]) if inner else str

    is_size = isinstance(info.json_schema_extra, dict) and info.json_schema_extra.get("kind") == "size"
    return str if is_size else of(info.annotation)


# A connection's form and its URI both give a mapping as text.
FromJson = BeforeValidator(_from_json)
# The form shows a list of shell lines as JSON, and saves it as text if an edit has broken that.
FromListing = BeforeValidator(_from_listing)


class Settings(BaseModel):
    """Some of a connection's extras. The others belong to another part; ``registry`` knows them all."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _numbers_as_typed(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str):
            return value
        kind = kind_of(cls.model_fields[str(info.field_name)])
        if kind is float and re.search(r"\d,\d", value):
            raise ValueError("has a comma, which can be read in two ways. Write it like 1500 or 1.5")
        return _whole(value) if kind is int else value


def shown(default: object, label: str, description: str, **form: Any) -> Any:
    """A field that is on the connection's form. ``form`` may give its ``kind``, ``format`` and ``names``.

    The form uses the last name, or ``name``. Airflow hides a value by words in its name: secret, token, proxy.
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
    min_poll_interval: Seconds = shown(2, "Minimum poll interval", "The least time between scheduler queries")
    outage_limit: Seconds = shown(24 * 3600, "Outage limit", "How long an outage is waited out")
    grace_period: Seconds = shown(60, "Grace period", "How long to wait for evidence that shows late")
    max_submitted: PositiveInt | None = shown(None, "Most submitted jobs", "The site's cap on your live jobs")
    encoding: Annotated[Encoding, AfterValidator(_of_logs)] | None = shown(
        None, "Encoding", "Of the logs and files that jobs write, such as gbk. Default: UTF-8"
    )
    cache_days: Annotated[float, Field(ge=0, le=36500)] = shown(
        7, "Cache days", "How long uploads are kept under work_dir after their last use; 0 keeps none", kind="days"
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
