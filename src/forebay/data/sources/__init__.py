"""The sources of `fb.pack`. Each lists its samples, then builds a record for any of them."""
