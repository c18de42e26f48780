"""Ordering one stream behind another, and keeping memory from reuse while a stream may touch it."""

from __future__ import annotations

from typing import Any

from memory._native.leases import Lease, QueuedCopy, can_block_on
from memory._native.operands import Operand
from memory._native.tensors import hold_memory, is_torch_tensor
from memory.backends import pending
from memory.backends.torch_tensors import torch_bytes
from memory.interface.place import CPU, Place
from memory.interface.streams import Event, Stream, is_external, queues_work


def order_behind(lead: Stream, other: Stream, event: Event | None, blocks: bool) -> None:
    """Has `lead` wait for an event of another stream, by default for all its work so far.

    `blocks` says that the caller is going to wait for `lead`. It is then not left waiting for a
    stream that stays paused, or waits for the caller. A graph waits only for work of its own.
    """
    if other is lead or other.backend.lost_in_fork or not queues_work(other):
        return
    if lead.backend is other.backend and not blocks:
        is_possible = getattr(lead, "_can_queue_wait", lambda *_: True)(other, event)
    else:
        is_possible = can_block_on(other, event)
    if is_possible:
        lead._follow(other, event or other.record_event())


def record_on(stream: Stream, lease: Lease | None, memory: Any) -> None:
    """Keep a block of ours, or else a foreign tensor or buffer, from reuse under `stream`."""
    if not queues_work(stream):
        return
    if lease is not None:
        lease.use_on(stream)
        if not lease.torch_orders:
            return None
    storage: Any = None
    place = CPU
    if lease is not None:
        place = lease.source.place
    elif is_torch_tensor(memory):
        place, storage = Place.of(memory.device), memory.untyped_storage()
    if place.kind == stream.place.kind and stream.native is not None:
        # Beside our own blocks, only storage from torch's allocator is resizable. torch ignores
        # the streams of one that has been sent to another process.
        is_torchs = lease is not None or (
            storage is not None and storage.resizable() and not hasattr(storage, "_memory_sent")
        )
        if is_torchs and stream.backend._torch and stream.backend._torch.cache.records_streams():
            flat = lease.torch_tensor() if lease else torch_bytes(str(place), 0).set_(storage)
            return flat.record_stream(stream.native)
    # Nothing tells us when it is freed, so cover the work queued so far.
    pending.hold(stream, (memory, storage, lease, lease and lease.keeper()), place)
    if storage is not None and memory.is_cpu:
        _keep_from_moving(stream, memory)


def _keep_from_moving(stream: Stream, tensor: Any) -> None:
    """A storage frees its memory when it is resized or shared, whoever holds the storage."""
    if (held := hold_memory(tensor)) is not None:
        pending.hold(stream, held, CPU)
    elif stream.can_wait():
        stream.record_event().synchronize()


def keep_for_copy(stream: Stream, end: Operand, event: Event | None = None) -> None:
    """Keep one end of a copy that has been queued. `event` is behind it, if there is one yet."""
    # An external stream may be gone by the time of the free, and so cannot be recorded.
    if not (is_external(stream) or (end.lease is None and end.on_host)):
        return record_on(stream, end.lease, end if end.tensor is None else end.tensor)
    is_held, place = end.hold_memory(), CPU if end.lease is None else end.lease.source.place
    if event is None:
        pending.hold(stream, end, place)
    else:
        pending.hold_behind(stream, event, end, place)
    if not is_held and stream.can_wait():
        stream.record_event().synchronize()


def make_for_stream(lease: Lease, stream: Stream) -> None:
    """A host block has no stream of its own, but can be meant for one."""
    if queues_work(stream):
        lease.use_on(stream)
        lease.last_stream = stream


def record_current_stream(lease: Lease) -> None:
    """Unless that is the block's own, or an external one, which may be gone by the free."""
    current = lease.source.backend.current_stream(lease.source.place.index or 0)
    if current is not lease.stream and not is_external(current):
        record_on(current, lease, None)


def take_on_current_stream(lease: Lease) -> bool:
    """Makes a workspace safe on the stream that is about to overwrite it, whichever it is for.

    That waits for the stream which had it last. False if it has to be asked again next time.
    """
    own, backend = lease.stream, lease.source.backend
    if not queues_work(own) or backend.lost_in_fork:
        return False
    current, last = backend.current_stream(own.place.index or 0), lease.last_stream or own
    if current is last:
        return True
    if backend.capturing():
        return False
    order_behind(current, last, None, blocks=False)
    if is_external(current) and current is not own:
        return False
    record_current_stream(lease)
    lease.last_stream = current
    return True


def follow_copies(lease: Lease, copies: list[QueuedCopy]) -> None:
    """Has the current stream of a block's device wait for these."""
    backend = lease.source.backend
    if not backend.lost_in_fork:
        current = backend.current_stream(lease.source.place.index or 0)
        for each in copies:
            order_behind(current, each.stream, each.event, blocks=False)
