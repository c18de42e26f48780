"""What one more request could get."""

from __future__ import annotations

from memory._errors import UnsupportedError
from memory._native.ledger import job_headroom
from memory._native.paging import unwritten_host_pages
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.backends import pending
from memory.interface.place import CPU

_GRANULE = 2 << 20


def headroom(arenas: Arenas, arena: Arena) -> int:
    pending.poll()
    room = arena.ledger.room()
    try:
        room = _on_host(arenas, arena, room) if arena.is_in_ram else _on_device(arena, room)
    except UnsupportedError:  # the device does not say what is free
        if room >= 1 << 63:
            raise
    return room - room % arena.page_size


def _on_host(arenas: Arenas, arena: Arena, allowed: int) -> int:
    """The system counts a page as free until it is written, even if it is a live block's."""
    allowed = min(allowed, job_headroom())
    room = arena.backend.usage(0).free + arena.ledger.releasable()
    cpu = arenas.get(CPU)
    committed = cpu.ledger.counter(True).current - cpu.ledger.spilled()
    if allowed <= room - committed:  # which spares the look at the pages
        return allowed
    resident = cpu.host.resident_bytes() if cpu.host else None
    # The second bound is for the strategies whose blocks are not on our own pages.
    unwritten = max(unwritten_host_pages(), committed - (resident or committed))
    return min(allowed, max(room - unwritten, 0))


def _on_device(arena: Arena, allowed: int) -> int:
    """Once the caches had gone back to it."""
    free, ours = arena.backend.usage(arena.index).free, arena.ledger.releasable()
    if arena.torch_cache:
        room = arena.torch_cache.largest_request(arena.index, free, ours, allowed)
    else:
        room = free + ours - (free + ours) % _GRANULE
    guards = 2 * arena.backend.alignment if arena.settings.debug else 0
    return min(allowed, max(room - guards, 0))
