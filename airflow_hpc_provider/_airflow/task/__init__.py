"""A task's life on a worker and in a trigger."""
