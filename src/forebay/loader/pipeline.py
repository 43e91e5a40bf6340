"""The threads of a loader: readers fill the ring, workers fill batches, and the caller takes them.

One lock guards the `TaskQueue`, and no reading or decoding happens under it. With no workers, the
caller does the same work itself. A pipeline never refers to its `Loader`, so that a dropped loader
can be finalized, which stops the pipeline.
"""

import functools
import threading
import time
from collections.abc import Callable

from forebay.data.stores.protocol import cut_short, unreadable
from forebay.data.stores.storage import StoreReader
from forebay.errors import UsageError
from forebay.loader.assembly import BatchState, Task
from forebay.loader.calls import CallQueue, Calls
from forebay.loader.producers.protocol import Worker
from forebay.loader.read_planner import ReadGroup, Spans
from forebay.loader.task_queue import TaskQueue
from forebay.loader.threads import CpuClock, check_for_stall, stop_at_exit, use_one_torch_thread

_POLL_SECONDS, _HELD_BACK_SECONDS = 0.2, 0.005
_JOIN_SECONDS = 1.0


class Pipeline:
    """Runs the reader and worker threads, and delivers finished batches in order."""

    def __init__(
        self,
        tasks: TaskQueue,
        storage: StoreReader | None,
        workers: int,
        readers: int,
        seconds: dict[str, float],
        calls: Calls,
    ) -> None:
        self._calls, self._queue = calls, CallQueue()
        self._collate_turns: dict[int, threading.Event] = {}
        self._tasks, self._assembler, self._storage = tasks, tasks.assembler, storage
        self.runs_user_code = tasks.assembler.producer.runs_user_code
        # A finalizer may call `stop` on a thread that holds the lock.
        self._lock = threading.RLock()
        self._readable = threading.Condition(self._lock)
        self._workable = threading.Condition(self._lock)
        self._finished = threading.Condition(self._lock)
        self._seconds = seconds
        self._ready: dict[int, BatchState] = {}
        self._failure: BaseException | None = None
        self.stopped = threading.Event()
        self._caller = Worker()
        self._workers: list[Worker] = []
        self._loops = [self._work] * workers + [self._read] * readers

    def start(self) -> None:
        stop_at_exit(self)
        for loop in self._loops:
            worker = Worker()
            # A thread that is stuck in someone's transform must not keep the process alive.
            worker.thread = threading.Thread(
                target=self._guard, args=(loop, worker), name=f"forebay{loop.__name__}", daemon=True
            )
            worker.thread.start()
            self._workers.append(worker)
        self._loops = []

    def get(self, epoch: int, count: int, timeout: float | None) -> BatchState | None:
        """Wait for the next batch, which has `count` samples. Return `None` if `count` is 0."""
        tasks = self._tasks
        with self._lock:
            tasks.epoch, tasks.is_awaited = epoch, True
            self._queue.await_batch(tasks.delivered)
            self._advance()
        while count and tasks.delivered not in self._ready:
            if self._workers:
                self._wait(timeout)
            else:
                self._work_inline()
        with self._lock:
            batch = self._ready.pop(tasks.delivered, None)
            tasks.delivered, tasks.is_awaited = tasks.delivered + 1, False
            self._advance()
        return batch

    def _wait(self, timeout: float | None) -> None:
        with self._lock:
            if self._tasks.delivered in self._ready:
                return
            if self._failure:
                raise self._failure
            if self.stopped.is_set():
                raise UsageError("The loader was closed while a batch was awaited.")
            woken = self._finished.wait(min(_POLL_SECONDS, (timeout or 1) / 4))
        if timeout and not woken:
            check_for_stall(self._workers, self._assembler.producer, timeout)

    def _work_inline(self) -> None:
        if self._tasks.has_task():
            started = time.thread_time()
            self._fill(self._tasks.take_task(), self._caller)
            self._seconds["worker_cpu"] += time.thread_time() - started
        else:
            started = time.monotonic()
            self._fetch(*self._tasks.reads.popleft(), self._caller)
            self._seconds["starved"] += time.monotonic() - started

    def _collect_seconds(self, worker: Worker) -> None:
        while worker.seconds:
            stage, seconds = worker.seconds.popitem()
            self._seconds[stage] += seconds

    def _advance(self) -> None:
        self._tasks.top_up()
        if self._tasks.reads:
            self._readable.notify()
        if self._tasks.has_task() or self._tasks.is_held_back():
            self._workable.notify()

    def _guard(self, loop: Callable[[Worker], None], worker: Worker) -> None:
        try:
            loop(worker)
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._finished.notify_all()

    def _read(self, worker: Worker) -> None:
        while True:
            with self._lock:
                while not (self._tasks.reads or self.stopped.is_set()):
                    self._readable.wait()
                if self.stopped.is_set():
                    return
                read = self._tasks.reads.popleft()
                if self._tasks.reads:
                    self._readable.notify()
            self._fetch(*read, worker)

    def _fetch(self, group: ReadGroup, spans: Spans, worker: Worker) -> None:
        assert self._storage is not None
        assert group.memory is not None
        memory, alignment = group.memory.data, group.alignment
        worker.begin("read", spans.item(0, 5))
        left = self._storage.read_together(spans, group.memory, alignment)
        for file, offset, length, start, stop, index in left:
            worker.begin("read", index)
            try:
                done = self._storage.read(file, offset, length, memory[start:stop], alignment)
                if done < length:
                    missing = start + offset % alignment + done
                    group.failures.append((missing + 1, stop, cut_short()))
            except OSError as error:
                group.failures.append((start + 1, stop, unreadable(error)))
        worker.begin(None)
        with self._lock:
            self._collect_seconds(worker)
            group.reads_left -= 1
            if self._tasks.has_task():
                self._workable.notify()

    def _work(self, worker: Worker) -> None:
        if self.runs_user_code:
            use_one_torch_thread()
        clock = CpuClock()
        while True:
            with self._lock:
                while not (self.stopped.is_set() or self._tasks.has_task()):
                    starved, started = self._tasks.is_starved(), time.monotonic()
                    # Poll, because there is no signal when the caller drops a batch.
                    self._workable.wait(_HELD_BACK_SECONDS if self._tasks.is_held_back() else None)
                    if starved:
                        self._seconds["starved"] += time.monotonic() - started
                if self.stopped.is_set():
                    return
                task, turn = self._take_task()
                self._advance()
            self._fill(task, worker, turn)
            del task  # An idle thread must not keep a batch from being reused.
            if used := clock.newly_used():
                with self._lock:
                    self._seconds["worker_cpu"] += used

    def _take_task(self) -> tuple[Task, threading.Event | None]:
        """The next task, with its turn if samples are made in turn. Such a task is one sample, so
        that the other threads decode the samples that follow it."""
        if self._calls.samples_in_turn:
            task = self._tasks.take_task(1)
            return task, self._queue.join(task.batch.number)
        task = self._tasks.take_task()
        if self._calls.collate_in_turn and task.row == 0:
            self._collate_turns[task.batch.number] = self._queue.join(task.batch.number)
        return task, None

    def _wait_for_turn(self, turn: threading.Event, worker: Worker) -> None:
        stage, index = worker.stage, worker.index
        worker.begin(None)  # Waiting for a turn is not a stall.
        turn.wait()
        worker.begin(stage, index)

    def _fill(self, task: Task, worker: Worker, turn: threading.Event | None = None) -> None:
        wait = functools.partial(self._wait_for_turn, turn, worker) if turn else None
        if wait and self._assembler.producer.store is None and not self._calls.decodes_on_threads:
            wait()
            wait = None
        self._assembler.fill(task, worker, self.stopped, wait)
        worker.begin(None)
        if turn:  # A sample that failed has not waited yet.
            turn.wait()
        with self._lock:
            self._collect_seconds(worker)
            if self.stopped.is_set():
                return
            complete = self._tasks.task_done(task)
            self._advance()
            if complete:
                turn = self._collate_turns.pop(task.batch.number, turn)
        if complete:
            self._finish(task.batch, worker, turn)
        if turn:
            with self._lock:
                self._queue.leave()

    def _finish(self, batch: BatchState, worker: Worker, turn: threading.Event | None) -> None:
        if turn:
            turn.wait()
            if self.stopped.is_set():
                return
        worker.begin("collate", int(batch.indices[0]))
        try:
            self._assembler.finish(batch)
        except Exception as error:
            batch.failures[len(batch.indices)] = error
        worker.begin(None)
        del worker.seconds["collate"]  # It is a stage only for the timeout.
        with self._lock:
            self._ready[batch.number] = batch
            self._finished.notify_all()

    def stop(self) -> list[threading.Thread]:
        """End the threads. Returns those that are still in a read or a transform, to end later."""
        with self._lock:
            self.stopped.set()
            self._ready.clear()
            self._queue.wake_all()
            for condition in (self._readable, self._workable, self._finished):
                condition.notify_all()
        threads = [worker.thread for worker in self._workers if worker.thread]
        if threading.current_thread() not in threads:
            deadline = time.monotonic() + _JOIN_SECONDS
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        return [thread for thread in threads if thread.is_alive()]
