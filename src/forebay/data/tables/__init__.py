"""Tables: reading them as people save them, deciding their features, and packing them."""
