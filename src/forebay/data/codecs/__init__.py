"""The ways to store a field, one to a module. `table` lists them."""
