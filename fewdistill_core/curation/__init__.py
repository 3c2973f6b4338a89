"""Judging labels and images by their embeddings."""
