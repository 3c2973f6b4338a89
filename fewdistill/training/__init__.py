"""Doing a run's jobs on this machine."""
