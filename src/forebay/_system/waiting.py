"""Time that this process has spent waiting for a pool's transfers. Reports read it."""

seconds = 0.0


def add(waited: float) -> None:
    global seconds
    seconds += waited
