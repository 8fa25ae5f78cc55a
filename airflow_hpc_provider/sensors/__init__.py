"""Tasks that wait for a job that they did not submit, or for a file."""
