"""Stores hold the bytes of samples: packs of records or of rows, folders and token files."""
