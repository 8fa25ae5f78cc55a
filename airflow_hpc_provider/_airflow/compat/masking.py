"""Airflow's own knowledge of what is secret, in this process."""

from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.log import mask_secret

__all__ = ["is_sensitive", "mask_secret", "redacted"]


def redacted(text: str) -> str:
    return str(redact(text))


def is_sensitive(name: str) -> bool:
    """Whether a variable or an extra of this name is hidden."""
    return str(redact("plain", name)) != "plain"
