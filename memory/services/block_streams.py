"""The slots that say which streams a block belongs to."""

from __future__ import annotations

from typing import Any

import attrs

from memory._errors import InvalidValueError
from memory._native.operands import locate
from memory.backends.devices import Devices
from memory.backends.ordering import record_on
from memory.interface.streams import StreamLike


@attrs.frozen
class Ordering:
    devices: Devices

    def record_stream(self, memory: Any, stream: StreamLike) -> None:
        record_on(self.devices.stream(stream), locate(memory), memory)

    def in_same_stream(self, memory: Any, stream: StreamLike) -> bool:
        ours, lease = self.devices.stream(stream), locate(memory)
        if lease is None:
            raise InvalidValueError(
                f"this {type(memory).__name__} is not on one of our blocks, so it has no stream"
            )
        return ours.place.is_host if lease.stream is None else lease.stream is ours
