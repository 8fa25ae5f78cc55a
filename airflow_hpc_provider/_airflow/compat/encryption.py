"""The key with which Airflow encrypts its connections."""

from airflow.sdk.crypto import get_fernet

__all__ = ["get_fernet"]
