"""A run's folder: its jobs, its files and its results."""
