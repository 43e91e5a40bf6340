"""What can be packed. Each source lists its samples, then builds a record for any of them."""
