"""What follows from a ledger. Nothing here reads or writes anything else."""
