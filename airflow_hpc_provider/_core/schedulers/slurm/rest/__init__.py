"""Reaches Slurm through slurmrestd, in place of its commands. Files still go by the transport."""
