"""The stage folder: what goes into it, and how what jobs leave in it is read. Knows no scheduler."""
