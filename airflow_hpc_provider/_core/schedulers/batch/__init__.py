"""What command-line schedulers share. Each of them is only a dialect."""
