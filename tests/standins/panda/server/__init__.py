"""Runs in .venv-idds, never in the test process."""
