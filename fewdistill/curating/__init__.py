"""Judging a model and improving its data: `evaluate`, `audit` and `suggest`."""
