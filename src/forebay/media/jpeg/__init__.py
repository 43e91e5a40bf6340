"""Decode only a box of a baseline JPEG, to the very pixels that libjpeg gives.

At pack time, `header` finds the file's tables, `walk` notes where each unit of blocks starts in the
compressed data, and `index` stores some of those checkpoints. At load time `crop` starts at the
checkpoints beside the box, and runs `entropy`, `dct` and `pixels` on what lies between them.
"""
