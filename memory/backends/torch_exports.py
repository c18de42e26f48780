"""Exports on the devices that torch drives."""

from __future__ import annotations

from typing import Any

import torch

from memory._native.leases import Lease, QueuedCopy
from memory.backends.ordering import order_behind, record_current_stream
from memory.backends.record_stream import see_record_stream
from memory.interface.exports import ExportRules
from memory.interface.streams import Stream


class TorchExports(ExportRules):
    def note_unrecordable(self, lease: Lease) -> None:
        backend, ranks = lease.source.backend._torch, torch.distributed
        if not backend.vendor.is_built():
            return
        see_record_stream()
        # torch.distributed records its streams past the dispatcher, and only on whole allocations.
        if lease.torch_orders and ranks.is_available() and ranks.is_initialized():
            others = backend.all_streams(lease.source.place.index or 0, often=False)
            if others is not None:
                lease.torch_orders = False
                lease.use_on(others)

    def dlpack(
        self, tensor: Any, lease: Lease, copies: list[QueuedCopy], options: dict[str, Any]
    ) -> Any:
        backend, own = lease.source.backend, lease.stream
        current = backend.current_stream(lease.source.place.index or 0)
        if own is None:
            return tensor.__dlpack__(**options)
        to_host = options.get("dl_device") not in (None, tensor.__dlpack_device__())
        is_copied = bool(options.get("copy") or to_host)
        if is_copied or options.get("stream") != -1:
            order_behind(own, lease.last_stream or own, None, blocks=False)
            for each in copies:
                order_behind(own, each.stream, each.event, blocks=False)
        ordered = self.order_consumer(own, options)
        if backend.capturing():
            return tensor.__dlpack__(**ordered)
        if not is_copied:
            self.note_consumer(lease, options.get("stream"))
            return tensor.__dlpack__(**ordered)
        # torch makes the copy on the current stream, and the consumer has to follow that.
        order_behind(current, own, None, blocks=False)
        if to_host:  # torch would wait with the interpreter lock held
            current.synchronize()
        capsule = tensor.__dlpack__(**ordered)
        record_current_stream(lease)
        self.order_consumer(current, options)
        return capsule

    def note_consumer(self, lease: Lease, given: int | None) -> None:
        """Keeps the block from reuse under the stream that a consumer has named."""
        record_current_stream(lease)

    def order_consumer(self, own: Stream, options: dict[str, Any]) -> dict[str, Any]:
        """Puts a consumer behind a block's stream, and gives the options for torch's `__dlpack__`,
        which puts it behind the current one."""
        if options.get("stream") != -1 and not own.backend.capturing():
            own.backend.current_stream(own.place.index or 0).wait_stream(own)
        return options
