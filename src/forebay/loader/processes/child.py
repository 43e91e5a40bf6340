"""What one of a loader's processes does: take a job, and then answer messages of samples in order.

The main thread runs only the user's code. One thread receives and another sends, so it never waits
for the loader. Before each stage of a sample it writes its progress to a shared file, so that
the loader can name the sample even after a SIGKILL. Stack dumps are appended to the same file.
"""

import contextlib
import ctypes
import faulthandler
import importlib
import mmap
import os
import pickle
import queue
import random
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from PIL import Image, ImageFile

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Spec
from forebay.errors import UsageError
from forebay.loader.processes import messages
from forebay.loader.processes.module_values import ModuleValues, module_values, set_module_values
from forebay.loader.producers.dataset import read_sample
from forebay.loader.producers.protocol import BadSampleError, Worker
from forebay.transforms._entries import ListItem
from forebay.transforms._plan import Plan

PROGRESS = struct.Struct("<qqd")
"""The number of the stage, the sample's index, and since when by `time.monotonic`."""
STAGES = None, "read", "transform"
DUMP_SIGNAL = signal.SIGUSR2

_PR_SET_PDEATHSIG = 1
# These exceed any transform's number. They differ because all three generators use one algorithm.
_SEEDS = 2**63, 2**63 + 1, 2**63 + 2
_USER_SEEDS = 2**63 + 2**32
# The threads that receive and send wait this long for the GIL.
_SWITCH_SECONDS = 0.001


@dataclass(frozen=True)
class ProcessJob:
    """The dataset and the transforms that each process gets a copy of."""

    dataset: Any
    """`None` if the samples arrive in the messages."""
    entries: list[ListItem]
    spec: Spec | None
    keeps_wrappers: bool
    leaves_endings: bool = False
    variables: ModuleValues = field(default_factory=module_values)


@dataclass(frozen=True)
class ProcessSettings:
    """Process-wide settings that a script may have changed, and that samples depend on."""

    arguments: list[str]
    loads_truncated: bool
    most_pixels: int | None
    torch_dtype: str | None

    @classmethod
    def here(cls) -> "ProcessSettings":
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else None
        return cls(sys.argv, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, dtype)

    def apply(self) -> None:
        sys.argv = self.arguments
        ImageFile.LOAD_TRUNCATED_IMAGES = self.loads_truncated
        Image.MAX_IMAGE_PIXELS = self.most_pixels
        if self.torch_dtype:
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, self.torch_dtype))


class Request(NamedTuple):
    """One sample for a process to load or transform."""

    sample: int
    data: Any
    is_started: bool
    """Whether `data` is the views that the plan's heads have made, and not a whole sample."""


class ProcessTraceback(Exception):
    """Shown as the cause of an error that was raised in a process."""


@dataclass
class SampleResult:
    """A process's answer for one sample, with any warnings that it raised."""

    value: Any = None
    """The finished sample, or else the error."""
    trace: str = ""
    is_bad_sample: bool = False
    warned: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)

    def fail(self, error: Exception) -> None:
        if isinstance(error, BadSampleError):
            self.is_bad_sample, error = True, error.error
        self.value, self.trace = _PicklableError(error), "".join(traceback.format_exception(error))

    def result(self) -> Any:
        if not self.trace:
            return self.value
        self.value.__cause__ = ProcessTraceback(f"in a loader's process:\n{self.trace.rstrip()}")
        raise BadSampleError(self.value) if self.is_bad_sample else self.value


@dataclass(frozen=True)
class _PicklableError:
    """Unpickles as the error, with its notes, and with text in place of what cannot be pickled.

    Pickle calls an error's class with its `args`, which many classes do not expect. Those are
    rebuilt without a call to their `__init__`.
    """

    error: Exception

    def __reduce__(self) -> Any:
        error = self.error
        state = {name: v if _can_pickle(v) else repr(v) for name, v in vars(error).items()}
        with contextlib.suppress(Exception):
            reduced: Any = error.__reduce__()
            make, arguments = reduced[:2]
            if str(make(*arguments)) == str(error) and _can_pickle((make, arguments)):
                return make, arguments, state
        return (
            _new_without_init,
            (type(error), error.args if _can_pickle(error.args) else (str(error),)),
            state,
        )


def _new_without_init(kind: type[Exception], arguments: Any) -> Exception:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def _can_pickle(value: Any) -> bool:
    try:
        messages.pack(value)
    except Exception:
        return False
    return True


class _Runner:
    """Answers the loader's messages by running the job's code."""

    def __init__(self, job: ProcessJob, generators: list[Any], progress: mmap.mmap) -> None:
        self._progress, self._worker = progress, Worker()
        self._take_job(job, generators)
        self._outcome = SampleResult()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(1)
        warnings.simplefilter("always")  # The loader's own filters decide.
        warnings.showwarning = self._note_warning

    def _take_job(self, job: ProcessJob, generators: list[Any]) -> None:
        set_module_values(job.variables)
        self._job, self._plan = job, Plan(job.entries, job.spec, job.leaves_endings)
        # Generators that were seeded alike, as for an image and its mask, stay alike.
        self._generators = [(rng, _state_number(rng)) for rng in generators]

    def _note_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        if (warning := (str(message), category, filename, lineno)) not in self._outcome.warned:
            self._outcome.warned.append(warning)

    def _begin(self, stage: str | None, index: int = 0) -> None:
        self._worker.begin(stage, index)
        self._progress[:] = PROGRESS.pack(STAGES.index(stage), index, self._worker.since)

    def answer(self, parts: list[memoryview]) -> list[memoryview]:
        started = time.process_time()
        message, generators = messages.unpack_from_loader(parts)
        if isinstance(message, ProcessJob):
            self._take_job(message, generators)
            return messages.pack(None)
        requests, keys = message
        seeds = zip(*(derive(keys, number).tolist() for number in _SEEDS), strict=True)
        outcomes = []
        for at, request in enumerate(requests):
            _seed(*next(seeds))
            for generator, number in self._generators:
                _seed_user_generator(
                    generator, int(derive(keys[at : at + 1], _USER_SEEDS + number)[0])
                )
            outcomes.append(outcome := SampleResult())
            self._outcome = outcome
            try:
                outcome.value = self._run(request, keys[at : at + 1])
            except Exception as error:
                outcome.fail(error)
        self._outcome = SampleResult()
        self._begin(None)
        seconds = {**self._worker.seconds, "worker_cpu": time.process_time() - started}
        self._worker.seconds.clear()
        with contextlib.suppress(Exception):
            return messages.pack((outcomes, seconds))
        for request, outcome in zip(requests, outcomes, strict=True):
            try:
                messages.pack(outcome.value)
            except Exception as error:
                outcome.fail(
                    UsageError(
                        f"Sample {request.sample} cannot be pickled, to leave its process: {error}."
                        "\nReturn arrays, tensors and plain values, or leave processes= out."
                    )
                )
        return messages.pack((outcomes, seconds))

    def _run(self, request: Request, key: Array) -> Any:
        index, data, is_started = request
        if self._job.dataset is not None:
            self._begin("read", index)
            data = read_sample(self._job.dataset, index)
        self._begin("transform", index)
        if is_started:
            return self._plan.finish(data, key)
        return self._plan.apply(data, key, keeps_wrappers=self._job.keeps_wrappers)


def _seed(for_random: int, for_numpy: int, for_torch: int) -> None:
    random.seed(for_random)
    np.random.seed(divmod(for_numpy, 2**32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)  # torch.manual_seed also seeds GPUs.


def _state_number(generator: Any) -> int:
    """A number that is equal for generators in the same state."""
    if isinstance(generator, random.Random | np.random.Generator | np.random.RandomState):
        return zlib.crc32(pickle.dumps(generator))
    return zlib.crc32(generator.get_state().numpy())


def _seed_user_generator(generator: Any, seed: int) -> None:
    """Reseed a generator in the job. Otherwise each process's copy would draw the same numbers."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        bits = type(generator._bit_generator)(seed)
        generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
    else:
        generator.manual_seed(seed)


def _forever(work: Callable[[], Any]) -> NoReturn:
    """The process ends with any of its threads, and waits for none that the user's code started."""
    status = 1
    try:
        while True:
            work()
    except (EOFError, ConnectionError):
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main(parent: int, channel: int, notes: int) -> None:
    if sys.platform == "linux":  # This works even on code that never releases the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    for descriptor in (channel, notes):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(notes, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, notes, all_threads=False)
    warnings.simplefilter("ignore")  # The loader's process has seen those of the imports.
    connection = socket.socket(fileno=channel)
    connection.setblocking(True)
    try:
        messages.unpack(messages.receive(connection)).apply()
        job, generators = messages.unpack_from_loader(messages.receive(connection))
        runner = _Runner(job, generators, mmap.mmap(notes, PROGRESS.size))
    except Exception:
        with contextlib.suppress(OSError):
            messages.send(connection, messages.pack(traceback.format_exc()))
        return
    messages.send(connection, messages.pack(""))
    sys.setswitchinterval(_SWITCH_SECONDS)
    received: queue.SimpleQueue[list[memoryview]] = queue.SimpleQueue()
    answers: queue.SimpleQueue[list[memoryview]] = queue.SimpleQueue()
    for work in (
        lambda: received.put(messages.receive(connection)),
        lambda: messages.send(connection, answers.get()),
    ):
        threading.Thread(target=_forever, args=(work,), daemon=True).start()
    _forever(lambda: answers.put(runner.answer(received.get())))
