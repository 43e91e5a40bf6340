"""A table with a column of file paths as a source for packing."""
