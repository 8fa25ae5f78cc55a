"""Bohrium."""
