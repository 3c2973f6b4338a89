"""Matching a student's maps to a source's, and meta-learning what to match."""
