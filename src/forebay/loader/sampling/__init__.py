"""The order of samples in an epoch, how they form batches, and the saved state."""
