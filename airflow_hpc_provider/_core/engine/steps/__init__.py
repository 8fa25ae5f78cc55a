"""What a worker does for a stage: open a try, add jobs, submit, and settle results."""
