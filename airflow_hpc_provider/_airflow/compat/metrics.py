"""Airflow's client for StatsD and OpenTelemetry."""

from airflow.sdk.observability import stats

__all__ = ["stats"]
