"""Warnings about what is lost when a file is decoded, such as the precision of flow.

A loss is a text that completes a sentence which starts with the file's name, and ends with a
remedy. It names no file itself, so that many files with one loss make one warning.
"""

DOUBLE_FLOW = "has flow that is rounded to float32.\nSave it as float32, as .flo files hold it."


def message(name: str, loss: str) -> str:
    return f"{name} {loss} Others like it are not named."
