"""How far the process has grown since a pool was made, to show beside the pool's budget."""

import resource
import sys

import psutil
import torch


class ProcessGrowth:
    """The peak of the process's memory on one device, over what it had at the start."""

    def __init__(self, device: torch.device) -> None:
        self.budget = 0
        self._gpu, self._process = device if device.type == "cuda" else None, psutil.Process()
        self._start = self._peak = self._now()
        self._earlier_peak = self._lifetime_peak()

    def _now(self) -> int:
        if self._gpu:
            return torch.cuda.memory_allocated(self._gpu)
        return int(self._process.memory_info().rss)

    def _lifetime_peak(self) -> int:
        if self._gpu:
            return torch.cuda.max_memory_allocated(self._gpu)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def sample(self) -> None:
        self._peak = max(self._peak, self._now())

    def peak_bytes(self) -> int:
        """The system's own peak is exact, but says nothing if it was reached before the start."""
        self.sample()
        if (peak := self._lifetime_peak()) > self._earlier_peak:
            self._peak = max(self._peak, peak)
        return self._peak - self._start
