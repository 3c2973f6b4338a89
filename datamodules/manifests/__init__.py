"""Label files: their text, their columns of labels and splits, and the files that they name."""
