"""The bytes of a pack on disk. docs/formats.md describes them."""
