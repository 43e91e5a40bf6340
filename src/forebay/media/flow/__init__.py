"""Optical flow and other frames of numbers: `.flo` files, the codec, resizing and colours."""
