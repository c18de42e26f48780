from collections.abc import Callable
from typing import Any, final

import torch

from memory._native.handles import Allocation
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.streams import Event, Stream

class Source:
    @property
    def place(self) -> Place: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def has_shim_tensors(self) -> bool: ...
    before_free: Callable[[Allocation], None] | None
    def growing_pool(self, lease: Lease) -> Any: ...

@final
class Lease:
    address: int
    nbytes: int
    source: Source
    owner: Any
    torch_orders: bool
    last_stream: Stream | None
    stream: Stream | None
    streams: list[Stream] | None
    is_batch: bool
    @property
    def asleep(self) -> bool: ...
    @property
    def in_torch_storage(self) -> bool: ...
    def set_asleep(self, asleep: bool) -> None: ...
    def keeper(self) -> object: ...
    def torch_tensor(self) -> torch.Tensor: ...
    def tensor(self, dtype: torch.dtype, offset: int, nbytes: int) -> torch.Tensor: ...
    def storage(self, offset: int, nbytes: int) -> torch.UntypedStorage: ...
    def wait_for_streams(self) -> None: ...
    def use_on(self, stream: Stream) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class QueuedCopy:
    stream: Stream
    event: Event

def can_block_on(stream: Stream, event: Event | None = None) -> bool: ...
