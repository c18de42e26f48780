"""A simulated accelerator: host memory, a capacity, real asynchrony and injected failures."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from memory._errors import BackendError, InvalidValueError
from memory._native.checks import check_size
from memory._native.operands import move_bytes
from memory._native.signals import Undo
from memory._native.system import HostRange
from memory.backends.host import reserve_host_range
from memory.backends.sim_stream import SimStream, streams_of
from memory.interface.backend import AddressRange, Backend, Span
from memory.interface.options import SimDevice
from memory.interface.place import Place
from memory.interface.records import DeviceInfo, Usage
from memory.interface.signals import destructor, restarted
from memory.interface.streams import Stream
from memory.interface.threads import ProcessLock

if TYPE_CHECKING:
    from memory._native.pages import HostReservation

CALLS = (
    *("allocate", "free", "copy", "pin", "unpin", "info", "usage", "new_stream"),
    *("record_event", "wait_event", "query", "synchronize"),
)


@attrs.define
class Injection:
    """A planned failure. `fired` counts the calls that it has failed so far."""

    after: int
    times: int
    error: BaseException | None
    fired: int = 0


class SimBackend(Backend):
    kind = "sim"
    addressable = host_visible = can_pin = True

    def __init__(self, devices: Sequence[SimDevice]) -> None:
        self._devices = tuple(devices)
        self._lock = ProcessLock()  # guards _used and _injections
        self._used = [0] * len(devices)
        self._injections: dict[str, Injection] = {}
        self.pinned: dict[int, int] = {}  # address -> size

    def inject(
        self, undo: Undo, call: str, after: int, times: int, error: BaseException | None
    ) -> Injection:
        if call not in CALLS:
            raise InvalidValueError(f"call must be one of {', '.join(CALLS)}, got {call!r}")
        injection = Injection(check_size(after, "after"), check_size(times, "times"), error)
        undo.add(setattr, injection, "times", 0)
        self._injections[call] = injection
        return injection

    def _trip(self, call: str) -> None:
        plan = self._injections.get(call)
        if plan is None:
            return
        with self._lock():
            plan.after -= 1
            if plan.after >= 0 or plan.fired >= plan.times:
                return
            plan.fired += 1
        kind = MemoryError if call == "allocate" else BackendError
        raise plan.error or kind(f"injected failure in {call}")

    def device_count(self) -> int:
        return len(self._devices)

    def info(self, index: int) -> DeviceInfo:
        self._trip("info")
        device = self._devices[index]
        sm = re.fullmatch("sm_([0-9]{1,3})([0-9])", device.architecture)
        capability = (int(sm[1]), int(sm[2])) if sm else None
        amd = device.architecture.startswith("gfx")
        return DeviceInfo(
            place=Place(self.kind, index),
            vendor="nvidia" if sm else "amd" if amd else "sim",
            name=device.name,
            architecture=device.architecture,
            capability=capability,
            compute_units=1,
            warp_size=64 if device.architecture.startswith("gfx9") else 32,
            total_memory=device.capacity,
            integrated=False,
            supports_bf16=capability is None or capability >= (8, 0),
        )

    def usage(self, index: int) -> Usage:
        self._trip("usage")
        capacity = self._devices[index].capacity
        return Usage(capacity - self._used[index], capacity)

    def allocate(self, index: int, nbytes: int) -> _Segment:
        charge = _Charge(self, index)
        charge.grow_to(nbytes)
        return _Segment(charge, HostRange(nbytes, self.alignment, sparse=True))

    def free(self, index: int, handle: _Segment, nbytes: int) -> None:
        self._trip("free")
        handle.charge.set(0)

    def reserve_range(self, index: int, nbytes: int) -> AddressRange:
        addresses = reserve_host_range(nbytes, "auto", readable_holes=False)
        return _SimRange(_Charge(self, index), addresses)

    def _unseen_streams(self, index: int) -> list[Stream]:
        return [stream for stream in streams_of(self) if stream.place.index == index]

    def address(self, handle: _Segment) -> int:
        return handle.memory.address

    def can_copy(self, dst: Place, src: Place) -> bool:
        """Two sim devices have no direct route, so copies between them are staged."""
        return (dst.is_host and src.is_host) or super().can_copy(dst, src)

    def copy(self, dst: Span, src: Span, stream: Stream) -> None:
        self._trip("copy")
        # Bare addresses, as a driver has. Keeping the ends alive is the caller's job.
        stream.launch(move_bytes, dst.address, src.address, src.nbytes)

    def pin(self, address: int, nbytes: int) -> None:
        self._trip("pin")
        if address in self.pinned:
            raise BackendError(f"{address:#x} is already pinned")
        self.pinned[address] = nbytes

    def unpin(self, address: int, nbytes: int) -> None:
        self._trip("unpin")
        if self.pinned.pop(address, None) != nbytes:
            raise BackendError(f"{nbytes} bytes at {address:#x} are not pinned")

    def new_stream(self, index: int, priority: int) -> Stream:
        self._trip("new_stream")
        return SimStream(self, Place(self.kind, index), priority, self._trip)

    def synchronize(self, index: int) -> None:
        for stream in self._unseen_streams(index):
            stream.synchronize()


@attrs.define(eq=False)
class _Charge:
    """Bytes that count against a device's capacity, at most for as long as this lives."""

    backend: SimBackend
    index: int
    nbytes: int = 0

    def grow_to(self, nbytes: int) -> None:
        backend, more = self.backend, nbytes - self.nbytes
        backend._trip("allocate")
        with backend._lock():
            if backend._used[self.index] + more > backend._devices[self.index].capacity:
                raise MemoryError(f"sim:{self.index} has no room for {more} bytes")
            self.set(nbytes)

    @restarted
    def set(self, nbytes: int) -> None:
        with self.backend._lock():
            self.backend._used[self.index] += nbytes - self.nbytes
            self.nbytes = nbytes

    @destructor
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and hasattr(self, "nbytes"):  # an interrupt may have ended __init__
            self.set(0)


@attrs.frozen
class _Segment:
    charge: _Charge
    memory: HostRange


@attrs.frozen
class _SimRange:
    charge: _Charge
    host: HostReservation

    @property
    def address(self) -> int:
        return self.host.address

    @property
    def page_size(self) -> int:
        return self.host.page_size

    def commit(self, offset: int, nbytes: int) -> None:
        with self.charge.backend._lock():
            try:
                self.charge.grow_to(self.host.committed + nbytes)
                self.host.commit(offset, nbytes)
            finally:
                self.charge.set(self.host.committed)

    def decommit(self, offset: int, nbytes: int) -> None:
        if self.host.committed_in(offset, nbytes):
            self.charge.backend._trip("free")
        with self.charge.backend._lock():
            try:
                self.host.decommit(offset, nbytes)
            finally:
                self.charge.set(self.host.committed)
