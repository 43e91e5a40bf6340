"""What running other people's data sets and transforms on threads calls for."""

import functools
import random
import sys
from typing import Any

import numpy as np


@functools.cache
def _openmp() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def use_one_torch_thread() -> None:
    """Keep torch's operations on this thread from starting a pool of their own.

    OpenMP's setting belongs to the calling thread. `torch.set_num_threads` would change the
    training thread's too.
    """
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # torch sets a thread up at its first call, over any setting.
        _openmp().limit(limits=1)


def global_generators() -> dict[str, object]:
    """The state of each global generator, to tell later whether something drew from it."""
    state: Any = np.random.get_state(legacy=False)["state"]
    states = {
        "random": random.getstate(),
        "numpy.random": [np.asarray(v).tobytes() for v in state.values()],
    }
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return dict(states)
