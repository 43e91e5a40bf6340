"""Times on a GPU's own clock. The host runs ahead of it, so a host's wait may cost nothing."""

import sys
from typing import Any


def mark() -> Any:
    """A timed event on the current stream, or `None` if this process does not use CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if (
        cuda is None
        or not getattr(cuda, "is_initialized", bool)()
        or cuda.is_current_stream_capturing()
    ):
        return None
    (event := cuda.Event(enable_timing=True)).record()
    return event
