"""The streams of the simulated accelerator. Their work really runs later, on threads."""

from __future__ import annotations

import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs

from memory._errors import BackendError, InvalidTypeError
from memory._forks import RLock
from memory._native.signals import Ignoring
from memory.backends import pending
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.signals import LiveObjects, restarted, start_thread
from memory.interface.streams import Event, Stream, check_event

_LINGER_SECONDS = 0.05  # how long an idle worker waits for more
_POLL_SECONDS = 0.02  # in case an interrupt has kept a waiter from being woken
_RESUME_SECONDS = 2  # how long our own waits give another thread to resume a paused stream
_all: LiveObjects[SimStream] = LiveObjects()


@attrs.frozen
class SimEvent(Event):
    stream: SimStream
    position: int

    def query(self) -> bool:
        self.stream._trip("query")
        return self.stream._done >= self.position

    def synchronize(self) -> None:
        self.stream._trip("synchronize")
        self.stream._wait_for(self.position)
        pending.poll()
        self.stream._raise_failure()


class SimStream(Stream):
    """Runs what is launched in order, on a thread that exists only while there is work.

    `pause()` and `resume()` make a race repeatable. An exception in launched work is raised by the
    next `synchronize`, as a driver would report it.
    """

    _outlives_its_work = True  # its thread holds it

    def __init__(
        self, backend: Backend, place: Place, priority: int, trip: Callable[[str], None]
    ) -> None:
        self.backend, self.place, self.priority, self._trip = backend, place, priority, trip
        self._queued = 0
        self._paused = False
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        # Guards the fields below. Events read the two counts without it, as the collector may
        # ask for one at any moment.
        self._lock = RLock()
        # An interrupt could leave a Condition locked, so each waiter has a queue to be woken by.
        self._waiters: list[queue.SimpleQueue[None]] = []
        self._jobs: deque[Callable[[], object]] = deque()
        self._waits: dict[int, SimEvent] = {}  # queued waits for other streams, by position
        self._done = self._queued
        self._worker: threading.Thread | None = None
        self._failure: BaseException | None = None

    def pause(self) -> None:
        """Start no more work until `resume()`."""
        self._paused = True

    @restarted
    def resume(self) -> None:
        self._paused = False
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        with self._lock:
            while self._waiters:
                self._waiters.pop().put(None)

    def _wait_until(self, is_true: Callable[[], object], seconds: float = math.inf) -> None:
        deadline, woken = time.monotonic() + seconds, queue.SimpleQueue[None]()
        while True:
            with self._lock:
                if is_true() or (left := deadline - time.monotonic()) <= 0:
                    return
                if woken not in self._waiters:
                    self._waiters.append(woken)
            with Ignoring(queue.Empty):
                woken.get(timeout=min(left, _POLL_SECONDS))

    def launch(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Queue `fn(*args)`, under the caller's grad mode. It keeps its arguments alive."""
        if not callable(fn):
            raise InvalidTypeError(f"fn must be callable, got {fn!r}")
        torch = sys.modules.get("torch")
        modes = torch and (torch.is_inference_mode_enabled(), torch.is_grad_enabled())

        def job() -> object:
            if torch is None or not modes:
                return fn(*args)
            with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
                return fn(*args)

        self._enqueue(job)

    def record_event(self) -> SimEvent:
        self._trip("record_event")
        return SimEvent(self, self._queued)

    def wait_event(self, event: Event) -> None:
        self._trip("wait_event")
        if not isinstance(event, SimEvent):
            self._enqueue(check_event(event).synchronize)
        elif event.stream._done < event.position:
            self._enqueue(lambda: event.stream._wait_for(event.position), event)

    def _follow(self, stream: object, event: Event) -> None:
        self.wait_event(event)

    def can_wait(self) -> bool:
        return not self._stalls_before(self._queued)

    def _resumes_soon(self, event: SimEvent | None) -> bool:
        """With no other thread that could resume it, there is nothing to wait for."""
        position = self._queued if event is None else event.position
        deadline = time.monotonic() + _RESUME_SECONDS
        while self._stalls_before(position):
            workers = {stream._worker for stream in _all}
            others = set(threading.enumerate()) - workers - {threading.current_thread()}
            if threading.current_thread() in workers or not others or time.monotonic() > deadline:
                return not self._stalls_before(position)
            time.sleep(0.001)
        return True

    def _can_queue_wait(self, other: Stream, event: Event | None) -> bool:
        """Work of its own waits at once, and not in the queue."""
        return threading.current_thread() is not self._worker or other.can_wait()

    def _stalls_before(self, position: int) -> bool:
        if self._done >= position:
            return False
        if self._paused or threading.current_thread() is self._worker:
            return True
        waits = (event for at, event in self._waits.copy().items() if at <= position)
        return any(event.stream._stalls_before(event.position) for event in waits)

    def _enqueue(self, job: Callable[[], object], waits_for: SimEvent | None = None) -> None:
        if threading.current_thread() is self._worker:
            job()  # work that queues more work is already in its turn
            return
        with self._lock:
            if self._worker is None:
                worker = threading.Thread(target=self._work, name=str(self.place), daemon=True)
                start_thread(worker)
                self._worker = worker
            # No handler can run between these lines, since none of them is a call.
            self._jobs += (job,)
            self._queued += 1
            if waits_for is not None:
                self._waits[self._queued] = waits_for
        self._wake_waiters()

    def _work(self) -> None:
        with self._lock:
            if self._worker is not threading.current_thread():  # its start was interrupted
                return
        with self:
            while job := self._next_job():
                try:
                    job()
                except BaseException as error:
                    self._failure = self._failure or error
                del job  # its arguments go before anyone learns that it is done
                with self._lock:
                    self._done += 1
                    self._waits.pop(self._done, None)
                    self._wake_waiters()

    def _next_job(self) -> Callable[[], object] | None:
        self._wait_until(lambda: self._jobs, _LINGER_SECONDS)
        with self._lock:
            if not self._jobs:
                self._worker = None
                return None
        self._wait_until(lambda: not self._paused)
        return self._jobs.popleft()

    def _wait_for(self, position: int) -> None:
        if threading.current_thread() is not self._worker:
            self._wait_until(lambda: self._done >= position)

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise BackendError(f"work on a stream of {self.place} failed: {failure!r}") from failure


def streams_of(backend: Backend) -> list[SimStream]:
    return [stream for stream in _all if stream.backend is backend]


def _forget_parents_work() -> None:
    for stream in _all:
        stream._reset()


os.register_at_fork(after_in_child=_forget_parents_work)
