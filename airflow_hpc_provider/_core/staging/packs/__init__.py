"""The part of a stage folder through which packed jobs are handed out, and tell how they ended."""
