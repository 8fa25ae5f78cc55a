"""clusterx."""
