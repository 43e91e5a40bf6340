import sys
from typing import Any


def mark() -> Any:
    """Record a timed event on the current stream, or return `None` if CUDA is not in use."""
    cuda = sys.modules.get("torch.cuda")
    is_in_use = getattr(cuda, "is_initialized", bool)()
    if cuda is None or not is_in_use or cuda.is_current_stream_capturing():
        return None
    (event := cuda.Event(enable_timing=True)).record()
    return event
