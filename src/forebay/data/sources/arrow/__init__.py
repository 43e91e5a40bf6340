"""Parquet files and Hugging Face datasets as sources for packing."""
