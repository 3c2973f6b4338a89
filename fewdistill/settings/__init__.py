"""A run's settings: how they are written, typed and layered. Nothing here reads an image."""
