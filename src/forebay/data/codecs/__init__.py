"""The ways to store a field, one to a module. `catalogue` lists them."""
