"""The types that all layers share. No I/O."""
