"""Routes the copies that involve a device or a stream."""

from __future__ import annotations

from collections.abc import Callable

from memory._errors import PlaceError, UnsupportedError
from memory._native.copies import DeviceCopies
from memory._native.devices import CurrentStream
from memory._native.handles import Allocation
from memory._native.operands import Copier, Operand, operand
from memory.backends import pending
from memory.backends.devices import Devices, stream_reader
from memory.backends.ordering import keep_for_copy, order_behind
from memory.backends.torch_tensors import flat_bytes
from memory.interface.backend import Span
from memory.interface.place import CPU, PINNED, Place
from memory.interface.signals import restarted
from memory.interface.streams import Event, Stream, StreamLike, queues_work

CHUNK = 4 << 20
Allocate = Callable[[Place, int, Stream | None], Allocation]


def _devices_among(*places: Place) -> list[Place]:
    return [place for place in places if not place.is_host]


def span_of(end: Operand, place: Place, holder: object = None) -> Span:
    lease, handle, offset = end.lease, None, 0
    if not end.on_host and end.nbytes:
        if lease is None or (lease.in_torch_storage and end.tensor is not None):
            handle, offset = flat_bytes(end.tensor), end.offset
        elif lease.in_torch_storage:
            handle, offset = lease.torch_tensor(), end.offset
        else:
            handle, offset = lease.owner.handle, end.address - lease.owner.address
    return Span(place, handle, offset, end.address, end.nbytes, holder)


class Copies:
    def __init__(self, devices: Devices, allocate: Allocate) -> None:
        self._devices, self._allocate = devices, allocate

    def slot(self) -> Callable[..., Event | None]:
        return Copier(DeviceCopies(self, pending.poller()).route).copy

    # The native DeviceCopies calls these four, and `route` for all that it cannot do.

    def cuda_current_stream(self, index: int) -> CurrentStream | None:
        return stream_reader(self._devices.backend("cuda"), index)

    def own_stream(self, stream: StreamLike) -> Stream:
        return self._devices.stream(stream)

    keep_for_copy = staticmethod(keep_for_copy)

    def wait_for_blocks(self, lead: Stream, dst: Operand, src: Operand, is_queued: bool) -> None:
        """A block's own stream may still have work on it, also from its previous holder. So may a
        stream on which we have queued a copy."""
        leases = [end.lease for end in (dst, src) if end.lease is not None]
        for own in {each for lease in leases for each in (lease.stream, lease.last_stream)}:
            if own is not None:
                order_behind(lead, own, None, blocks=not is_queued)
        for end in (dst, src):
            for copy in end.copies_ahead(end is dst, lead) or ():
                order_behind(lead, copy.stream, copy.event, blocks=not is_queued)

    def route(self, dst: Operand, src: Operand, stream: StreamLike | None) -> Event | None:
        pending.poll()
        target, source = self._span(dst), self._span(src)
        ends = _devices_among(source.place, target.place)
        if stream is None:
            lead = self._devices.current_stream(ends[0] if ends else CPU)
            if lead.backend.capturing():
                raise UnsupportedError(f"during graph capture a copy on {ends[0]} needs stream=")
        else:
            lead = self._devices.stream(stream)
            # Any other stream can join a capture, by waiting for the current one.
            if lead.backend.capturing() and lead is lead.backend.default_stream(lead.place.index):
                lead = lead.kept_in_capture()
            if ends and not lead.place.is_host and lead.place not in ends:
                raise PlaceError(
                    f"a copy from {source.place} to {target.place} cannot run on {lead.place}"
                )
        self.wait_for_blocks(lead, dst, src, stream is not None)
        transfer = _Transfer(self, lead, [dst, src])
        finished = False
        try:
            if source.nbytes:
                transfer.run(target, source, ends)
            if stream is not None:
                event = lead.record_event()
                if queues_work(lead) and not lead.backend.capturing():
                    for end in (dst, src):
                        end.note_queued(lead, event, end is dst)
                        if end.queued is not None:
                            pending.hold_behind(lead, event, end.queued, None)
                return event
            lead.synchronize()
            finished = True
            return None
        finally:
            if not finished:  # on a failure too: some of the work may be queued
                transfer.keep_alive()

    def _span(self, end: Operand) -> Span:
        if end.lease is not None:
            return span_of(end, end.lease.source.place)
        return span_of(end, CPU if end.on_host else self._devices.resolve(end.tensor.device))


class _Transfer:
    """One copy: the streams that it runs on, and the memory that they touch."""

    def __init__(self, copies: Copies, lead: Stream, touched: list[Operand]) -> None:
        self._copies, self._devices = copies, copies._devices
        self._lead, self._touched = lead, touched
        self._streams: list[Stream] = []

    def run(self, dst: Span, src: Span, ends: list[Place]) -> None:
        direct = self._runner(dst.place, src.place)
        overlap = dst.place is src.place and abs(dst.address - src.address) < src.nbytes
        if direct is not None and not (overlap and ends):
            self._line_up([direct], ends)
            direct.backend.copy(dst, src, direct)
        else:
            via = PINNED if direct is None else src.place
            reader, writer = self._runner(via, src.place), self._runner(dst.place, via)
            if reader is None or writer is None:
                raise UnsupportedError(f"no back end can copy from {src.place} to {dst.place}")
            self._line_up([reader, writer], ends)
            self._stage(dst, src, via, reader, writer)
        for stream in self._streams:
            self._lead.wait_stream(stream)

    def _runner(self, dst: Place, src: Place) -> Stream | None:
        """A stream of the first back end that takes the pair: the caller's, source's, target's."""
        lead = self._lead
        places = _devices_among(src, dst)
        if (not places or lead.place in places) and lead.backend.can_copy(dst, src):
            return lead
        for place in places or [CPU]:
            if self._devices.backend(place.kind).can_copy(dst, src):
                return self._devices.current_stream(place)
        return None

    def _line_up(self, runners: list[Stream], ends: list[Place]) -> None:
        """Put the work behind the caller's current streams."""
        ahead = [self._lead, *map(self._devices.current_stream, ends or [self._lead.place])]
        self._streams = list(dict.fromkeys(runners))
        for runner in self._streams:
            for stream in dict.fromkeys(ahead):
                runner.wait_stream(stream)

    def _stage(self, dst: Span, src: Span, via: Place, reader: Stream, writer: Stream) -> None:
        """Through two chunks in turn, so that one is filled while the other is emptied."""
        starts = range(0, src.nbytes, CHUNK)
        if dst.place is src.place and dst.address > src.address:
            starts = starts[::-1]  # so that an overlap is read before it is overwritten
        size, stream = min(CHUNK, src.nbytes), None if via is PINNED else reader
        chunks = []
        for _ in starts[:2]:
            self._touched.append(operand(self._copies._allocate(via, size, stream), "chunk"))
            chunks.append(self._copies._span(self._touched[-1]))
        emptied: dict[int, Event] = {}
        for count, start in enumerate(starts):
            turn, nbytes = count % 2, min(CHUNK, src.nbytes - start)
            chunk = chunks[turn].part(0, nbytes)
            if turn in emptied:
                reader._follow(writer, emptied[turn])
            reader.backend.copy(chunk, src.part(start, nbytes), reader)
            writer.wait_stream(reader)
            writer.backend.copy(dst.part(start, nbytes), chunk, writer)
            emptied[turn] = writer.record_event()

    @restarted
    def keep_alive(self) -> None:
        for stream in filter(queues_work, self._streams):
            for end in self._touched:
                keep_for_copy(stream, end)
