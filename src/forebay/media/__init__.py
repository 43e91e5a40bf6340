"""Pixels: image files, the JPEG crop index, and the resize and colour kernels."""
