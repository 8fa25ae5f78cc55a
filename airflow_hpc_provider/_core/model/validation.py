"""Turns pydantic's findings into one message that names the cause and the remedy."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from airflow_hpc_provider.exceptions import InvalidStage

_Model = TypeVar("_Model", bound=BaseModel)


class Strict(BaseModel):
    """A model that refuses unknown fields, and reads ``None`` as unset."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        known = cls.__pydantic_fields__
        for key in value:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, n=1)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise ValueError(f"unknown field {key!r}. {hint}The fields are: {', '.join(known)}")
        return {key: item for key, item in value.items() if item is not None}


def validated(model: type[_Model], value: object, what: str) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # The values are left out, as they may be secrets.
        findings = [
            ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")]))
            for item in error.errors(include_input=False, include_url=False)
        ]
        raise InvalidStage(f"{what} is invalid: {'; '.join(findings)}.") from None
