from collections.abc import Callable
from typing import final

import torch

from memory._native.handles import Allocation
from memory._native.leases import Source
from memory._native.operands import Operand
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.streams import Stream

@final
class Wrapper(Source):
    def __init__(self, place: Place, backend: Backend, reuse: object) -> None: ...
    def wrap(
        self,
        source: Operand,
        handle: object,
        handle_address: int,
        stream: Stream | None,
        on_free: Callable[[], object] | None,
    ) -> Allocation: ...
    def wrap_storage(
        self, flat: torch.Tensor, made_up_address: int, stream: Stream | None
    ) -> Allocation: ...
