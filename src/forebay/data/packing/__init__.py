"""Pack a source, unpack a pack, and verify one."""
