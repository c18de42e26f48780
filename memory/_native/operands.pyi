from collections.abc import Callable
from typing import Any, final

from memory._native.leases import Lease, QueuedCopy
from memory.interface.streams import Event, Stream, StreamLike

@final
class Operand:
    address: int
    nbytes: int
    offset: int
    lease: Lease | None
    tensor: Any
    on_host: bool
    queued: QueuedCopy | None
    def copies_ahead(self, writes: bool, stream: Stream | None) -> list[QueuedCopy] | None: ...
    def hold_memory(self) -> bool: ...
    def note_queued(self, stream: Stream, event: Event, writes: bool) -> None: ...

@final
class Copier:
    def __init__(
        self, route: Callable[[Operand, Operand, StreamLike | None], Event | None]
    ) -> None: ...
    def copy(
        self,
        dst: Any,
        src: Any,
        nbytes: int | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: StreamLike | None = None,
    ) -> Event | None: ...

def operand(value: object, name: str, written: bool = False) -> Operand: ...
def locate(value: object) -> Lease | None: ...
def move_bytes(dst: int, src: int, nbytes: int) -> None: ...
def memory_at(address: int, nbytes: int) -> memoryview: ...
