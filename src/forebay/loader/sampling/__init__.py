"""Which sample comes at each position of an epoch, how positions form batches, and the saved state."""
