"""What a back end does as its blocks are exported to torch and to other libraries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from memory._native.leases import can_block_on

if TYPE_CHECKING:
    from memory._native.leases import Lease, QueuedCopy
    from memory.interface.streams import Stream


class ExportRules:
    """These suit any device whose streams torch does not know."""

    def prepare(self) -> None:
        """Called before the first tensor on one of its blocks."""

    def note_unrecordable(self, lease: Lease) -> None:
        """A block is about to get a storage whose streams torch's allocator will ignore."""

    def note_unknown_consumer(self, lease: Lease) -> None:
        """Another library may use a block on a stream that can be gone by the block's free."""

    def cuda_stream_handle(self, stream: Stream | None) -> int | None:
        """A block's stream for `__cuda_array_interface__`, which None withholds."""
        return None

    def dlpack(
        self, tensor: Any, lease: Lease, copies: list[QueuedCopy], options: dict[str, Any]
    ) -> Any:
        """A capsule of a block's tensor. `copies` are those still queued on its bytes."""
        streams = {lease.stream, lease.last_stream, *(each.stream for each in copies)}
        if options.get("copy"):  # which the CPU makes at once
            for stream in streams:
                if stream is not None and can_block_on(stream):
                    stream.record_event().synchronize()
        elif lease.stream is not None and options.get("stream") != -1:
            current = lease.source.backend.current_stream(lease.source.place.index or 0)
            for stream in filter(None, streams):
                current.wait_stream(stream)
        return tensor.__dlpack__(**options)
