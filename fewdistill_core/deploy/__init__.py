"""A finished student: predicting with it, and writing it for other runtimes."""
