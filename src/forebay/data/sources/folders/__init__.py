"""Folders of images and of videos as sources for packing."""
