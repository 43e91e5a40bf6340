"""WebDataset tars as a source for packing."""
