"""The task instance's HPC tab, and its link to the job's own page."""
