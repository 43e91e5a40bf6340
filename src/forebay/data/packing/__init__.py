"""From a source to a committed pack, and back; and the check of a whole pack."""
