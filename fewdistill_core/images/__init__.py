"""Image files: finding and reading them, and telling which are copies of one picture."""
