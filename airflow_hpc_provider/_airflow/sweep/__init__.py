"""Cancels the jobs of tasks that have ended."""
