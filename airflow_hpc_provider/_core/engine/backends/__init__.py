"""Submits, polls, cancels and collects, whether jobs are packed or not."""
