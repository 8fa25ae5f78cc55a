"""Looks secrets up, and finds those that templates have put in."""
