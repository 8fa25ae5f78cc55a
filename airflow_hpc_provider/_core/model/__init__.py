"""Types and their rules, with no I/O."""
