from typing import final

from memory._native.devices import Poller
from memory._native.operands import Operand
from memory.interface.streams import Event, StreamLike

@final
class DeviceCopies:
    def __init__(self, general: object, poller: Poller) -> None: ...
    def route(self, dst: Operand, src: Operand, stream: StreamLike | None) -> Event | None: ...
