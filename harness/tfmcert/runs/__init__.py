"""Resuming, workers, the cluster, and the environments of other releases."""
