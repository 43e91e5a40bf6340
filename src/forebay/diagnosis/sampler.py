"""Look, many times a second, at what the workers are doing while the training loop waits.

Totals cannot tell the CPU time of preparing data from that of the model, and the kernel seldom
counts a process's time on disks. The states of the threads during a wait show both.
"""

import threading
import time
from collections import Counter

from forebay._system import processes

_SECONDS = 0.02
_MOST_SHARE = 0.01


class Sampler:
    """Samples thread states, only between an epoch's first batch and its last, when nobody
    forks."""

    def __init__(self) -> None:
        self.waiting = False
        self.looks = 0
        self.busy_looks = 0
        """The looks at which any thread was running."""
        self.states: Counter[str] = Counter()
        """Summed over the looks: the number of threads in each state."""
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self.stop()
        self._stop = threading.Event()
        arguments = self._stop, threading.get_native_id()
        self._thread = threading.Thread(
            target=self._run, args=arguments, name="forebay_watch", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._thread = None

    def _run(self, stop: threading.Event, waiter: int) -> None:
        pause, ignored = _SECONDS, {threading.get_native_id()}
        while not stop.wait(pause):
            if not self.waiting:
                continue
            begun = time.thread_time()
            states = processes.thread_states(ignored, waiter)
            if self.waiting and states:
                self.looks += 1
                self.busy_looks += states["R"] > 0
                self.states += states
            pause = max(_SECONDS, (time.thread_time() - begun) / _MOST_SHARE)
