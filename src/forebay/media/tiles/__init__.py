"""Lossless tiles, of which a crop reads and decodes only those that it touches."""
