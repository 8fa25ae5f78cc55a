"""One trigger for each scheduler."""
