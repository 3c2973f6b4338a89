"""A reader for each format of label file. Each gives a `Grid`, and knows nothing of what becomes of it."""
