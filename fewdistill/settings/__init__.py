"""A run's settings: how they are written, typed and layered, and the rules that follow the data."""
