"""Doing a run's jobs on a cluster, and following them."""
