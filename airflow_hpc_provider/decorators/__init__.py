"""``@task.<scheduler>``: runs the decorated function as a job."""
