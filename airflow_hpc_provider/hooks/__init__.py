"""One hook for each scheduler."""
