"""One deferrable operator for each scheduler."""
