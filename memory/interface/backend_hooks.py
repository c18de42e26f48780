"""The private half of Backend: what else differs between the library's own kinds of place.

The defaults suit any accelerator, so a back end from outside need not know of them. General code
asks these, and never tests for a kind by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from memory._errors import UnsupportedError
from memory._native.handles import can_block_on

if TYPE_CHECKING:
    from memory._native.devices import CurrentStream
    from memory._native.handles import Lease, QueuedCopy
    from memory._native.pool import Pages
    from memory.interface.options import Settings
    from memory.interface.streams import Stream


class AddressRange(Protocol):
    """Addresses that stay the same while pages come and go. It is released when it is dropped."""

    @property
    def address(self) -> int: ...

    @property
    def committed(self) -> int:
        """The bytes at its start that have pages, in whole pages."""

    def commit(self, nbytes: int) -> None:
        """Give pages to at least this many bytes. MemoryError changes nothing."""

    def decommit(self, keep: int) -> None:
        """Give back the pages beyond `keep` bytes. No queued work uses them."""


class BackendHooks:
    kind: str

    # A block belongs to a stream, and copies are queued. On the host neither is so.
    _stream_ordered = True
    # How long `release` waits for the streams that still hold the place's freed blocks.
    _release_seconds = math.inf
    # The options of `init` that apply to it beyond strategy, limit and debug.
    _host_options: tuple[str, ...] = ()
    # `pin` locks pages, and does not just pretend to.
    _pin_locks_pages = True
    # `unpin` waits for the devices, and is illegal during graph capture.
    _unpin_waits = False
    # torch has a caching allocator for it, whose figures `_torch_stat` gives.
    _has_torch_stats = False
    # Its tensors are all on our blocks, so the `torch_*` stats are our own.
    _owns_all_tensors = False
    # If torch queues work on exported blocks without telling us: the streams that it may be on.
    _export_streams: Callable[[], Iterable[Stream]] | None = None
    # The c10::DeviceType under which the shim can make tensors from its addresses, if any.
    _c10_device_type = -1
    # A forked child has its pages in common with the parent, and so must not reuse them.
    _shares_pages_with_children = False
    # Its blocks count in a job: as private memory, or as memory that other processes can map.
    _in_host_memory = _in_shared_memory = False
    # This process was forked after the driver had started, and so must not call it.
    _lost_in_fork = False

    def _usable_strategy(self, wanted: str) -> str:
        """The one of `strategies` that serves in place of `wanted`."""
        return wanted

    def _free_waits_for_devices(self, handle: Any) -> bool:
        """If so, `free` is put off to a call that may block."""
        return False

    def _apply_settings(self, settings: Settings) -> None:
        """Called before the place is first used."""

    def _native_page_source(self, index: int, cached: bool) -> Pages | None:
        """A source that a pool draws on in place of `allocate` and `free`."""
        return None

    def _reserve_address_range(self, index: int, nbytes: int) -> AddressRange:
        raise self._unsupported("max_nbytes, which needs virtual memory")

    def _resident_bytes(self) -> int | None:
        """The real size of the process, where this place is what that is made of."""
        return None

    def _empty_upstream_cache(self, index: int) -> int:
        """Empty the allocator that lies beneath ours, and say how many bytes it let go."""
        return 0

    def _torch_stat(self, index: int, stat: str, peak: bool) -> int:
        """torch's "allocated" or "reserved" bytes."""
        raise self._unsupported(f"the stat torch_{stat}")

    def _reset_torch_peaks(self, index: int) -> None:
        """For a back end that has `_torch_stat`."""

    def _total_memory(self, index: int) -> int | None:
        """For a limit in percent, where `usage` would cost more."""
        return None

    def _reports_tensors(self) -> bool:
        """Whether the tracker shim can follow torch's allocator. It raises for a stated reason."""
        return False

    def _is_likely_present(self) -> bool:
        """Whether it seems to have a device, as far as can be told without starting its driver."""
        return True

    def _cap_torch(self, index: int, limit: int | None) -> bool:
        """Hold torch's allocator to a limit, and say whether no cap of the program's is lower."""
        return False

    def _torch_records_streams(self) -> bool:
        """Whether `Tensor.record_stream` works on what torch allocates here."""
        return True

    def _native_current_stream(self, index: int) -> CurrentStream | None:
        """A reader of `current_stream` that needs no Python."""
        return None

    def _all_streams(self, index: int, often: bool) -> Stream | None:
        """Stands for the streams that torch may use unseen. `often` trades delay for less work."""
        return None

    def _prepare_exports(self) -> None:
        """Called before the first tensor on one of its blocks."""

    def _note_unrecordable_export(self, lease: Lease) -> None:
        """A block is about to get a storage whose streams torch's allocator will ignore."""

    def _note_unknown_consumer(self, lease: Lease) -> None:
        """Another library may use a block on a stream that can be gone by the block's free."""

    def _export_dlpack(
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
        return tensor.__dlpack__(**self._order_dlpack_consumer(lease.stream, options))

    def _order_dlpack_consumer(self, own: Stream | None, options: dict[str, Any]) -> dict[str, Any]:
        """Put a consumer behind a block's stream, and give the options for torch's `__dlpack__`."""
        return options

    def _wrap_torch_stream(self, native: Any) -> Stream | None:
        """Our one object for a torch stream of this kind."""
        return None

    def _cuda_stream_handle(self, stream: Stream | None) -> int | None:
        """A block's stream for `__cuda_array_interface__`, which None withholds."""
        return None

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the {self.kind} back end does not support {what}")
