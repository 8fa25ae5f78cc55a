"""Ways to run a shell script on a cluster."""
