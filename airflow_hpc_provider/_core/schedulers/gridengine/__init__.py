"""Grid Engine: Sun, Son of, Univa and Altair."""
