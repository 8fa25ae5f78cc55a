"""Follows stages without submitting for them."""
