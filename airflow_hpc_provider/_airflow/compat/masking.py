"""Airflow's own knowledge of what is secret, in this process."""

import re

from airflow.sdk._shared.secrets_masker import _secrets_masker, redact
from airflow.sdk.log import mask_secret

__all__ = ["is_sensitive", "known", "mask_secret", "redact", "redacted"]


def redacted(text: str) -> str:
    return str(redact(text))


def known() -> set[str]:
    """The values that ``redacted`` hides. Airflow keeps them escaped."""
    return {re.sub(r"\\(.)", r"\1", each, flags=re.DOTALL) for each in _secrets_masker().patterns.copy()}


def is_sensitive(name: str) -> bool:
    """Whether a variable or an extra of this name is hidden."""
    return str(redact("plain", name)) != "plain"
