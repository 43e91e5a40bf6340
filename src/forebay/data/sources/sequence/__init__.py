"""Python sequences and iterables of samples as sources for packing."""
