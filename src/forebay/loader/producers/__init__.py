"""A producer for each kind of data, which turns indices into the samples of a batch."""
