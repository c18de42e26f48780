"""Keeps objects alive until a stream has passed them.

Freed blocks, released segments, fences and the ends of queued copies all wait here. Whatever must
then happen is their destructor's job, so an object held for several streams waits for them all.
"""

import time
from collections import deque
from collections.abc import Callable

import attrs

from memory._errors import UnsupportedError
from memory._native.devices import Poller, RawEvent
from memory._native.signals import Ignoring, is_interrupt
from memory.interface.backend import Backend
from memory.interface.place import CPU, DISK, SHARED, Place
from memory.interface.signals import restarted
from memory.interface.streams import Event, Stream
from memory.interface.threads import ProcessLock


@attrs.define(eq=False)
class _Entry:
    held: object
    place: Place | None  # whose memory it keeps from reuse
    event: Event | None = None  # None until the stream could be asked for one


# The lock guards adding and removing queues. A destructor may re-enter at any point.
_lock = ProcessLock()
_queues: dict[Stream, deque[_Entry]] = {}
# In a forked child, what waited for the parent's streams. Letting it go would call their driver.
_inherited: list[_Entry] = []
_PATIENCE_SECONDS = 10  # for a stream that cannot be waited for


@restarted
def hold(stream: Stream, held: object, place: Place | None = None) -> None:
    """Keep `held` until the work now on `stream` is done. Never blocks, and never fails."""
    entry = _Entry(held, place)
    if stream.backend.lost_in_fork:
        if place not in (CPU, SHARED, DISK):  # which the parent's streams cannot reach here
            _inherited.append(entry)
    elif not _passed(stream, entry):
        hold_behind(stream, entry.event, held, place)


def hold_behind(stream: Stream, event: Event | None, held: object, place: Place | None) -> None:
    """Like `hold`, with an event that has just been recorded, if one could be."""
    entry = _Entry(held, place, event)
    if (queue := _queues.get(stream)) is not None:  # the usual case, which is spared the lock
        queue.append(entry)
        if _queues.get(stream) is queue:  # so whoever removes that queue will see the entry
            return
    with _lock():
        _queues.setdefault(stream, deque()).append(entry)


def poll() -> None:
    """Let go of all whose streams have passed them."""
    if _queues:
        for stream, queue in _queues.copy().items():
            _advance(stream, queue)


def poll_thoroughly() -> bool:
    """Also the streams that are costly to ask, and so mostly put it off. False if none waits."""
    hurries = [hurry for stream in _queues.copy() if (hurry := getattr(stream, "_hurry", None))]
    for hurry in hurries:
        hurry()
    if hurries:
        poll()
    return bool(hurries)


def leave_to_parent(backend: Backend) -> None:
    """In a forked child."""
    for stream in [each for each in _queues if each.backend is backend]:
        _inherited.extend(_queues.pop(stream))


def wait_until(condition: Callable[[], bool], place: Place) -> bool:
    """Polls while the streams that hold memory of a place go on. False if they have stopped."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        queues = [(stream, queue.copy()) for stream, queue in _queues.copy().items()]
        if any(
            any(entry.place is place for entry in entries)
            and _is_worth_waiting_for(stream, entries)
            for stream, entries in queues
        ):
            deadline = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            return False
        del queues
        time.sleep(0.001)
        poll()
    return True


def poller() -> Poller:
    """For the native paths."""
    return Poller(_queues, poll)


def drain(place: Place, deadline: float) -> None:
    """Wait for the streams that hold memory of this place, if they can be waited for."""
    for stream, queue in _queues.copy().items():
        entries, pause = queue.copy(), 1e-5
        if any(entry.place is place for entry in entries):
            if catch_up := getattr(stream, "_catch_up", None):  # it has no events to poll
                catch_up()
                continue
            # Polled, since synchronize() would consume an error meant for the user.
            while time.monotonic() < deadline and _is_worth_waiting_for(stream, entries):
                time.sleep(pause)
                pause = min(pause * 2, 1e-3)
    poll()


def _is_worth_waiting_for(stream: Stream, entries: deque[_Entry]) -> bool:
    """Drops the entries that the stream has passed."""
    with Ignoring(Exception):  # a failing stream keeps what it holds
        while entries and stream.can_wait():
            # The stream is asked only for a missing event, since an external one may be gone.
            event = entries[0].event = entries[0].event or stream.record_event()
            if not event.query():
                return True
            entries.popleft()
    return False


def holds_memory_of(place: Place, backend: Backend) -> bool:
    """The streams of an earlier table's device hold nothing of this one's."""
    queues = [
        queue
        for stream, queue in _queues.copy().items()
        if stream.backend is backend or stream.place.kind != place.kind
    ]
    return any(entry.place is place for queue in queues for entry in list(queue))


def _passed(stream: Stream, entry: _Entry) -> bool:
    try:
        if type(entry.event) is not RawEvent and not stream.can_wait():  # which is safe to ask
            return False
        entry.event = entry.event or stream.record_event()
        return entry.event.query()
    except UnsupportedError:  # the event is part of another thread's graph
        entry.event = None
        return False
    except Exception as error:
        if is_interrupt(error):
            raise
        return False  # asked again at the next poll


def _advance(stream: Stream, queue: deque[_Entry]) -> None:
    with Ignoring(IndexError, ValueError):  # it is empty, or another thread is at it
        while _passed(stream, entry := queue[0]):
            queue.remove(entry)
            entry.held = None
    with _lock():
        if not queue and _queues.get(stream) is queue:
            del _queues[stream]
            if queue and _queues.setdefault(stream, queue) is not queue:  # something slipped in
                _queues[stream].extend(queue)
