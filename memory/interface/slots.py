"""The method table's slots, and their types. The plain function of a slot's name documents it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import attrs

from memory._errors import InvalidTypeError

if TYPE_CHECKING:
    from typing_extensions import Buffer as HasBuffer

    from memory._native.handles import Allocation
    from memory.interface.backend import Backend
    from memory.interface.place import Place, PlaceLike
    from memory.interface.protocols import (
        AllocatorFacade,
        ContextCell,
        ContextParts,
        Counter,
        Measurement,
        Reclaimer,
        Reservation,
        TagScope,
        Trace,
    )
    from memory.interface.records import DeviceInfo, JobStats, Refusal, Stats, TagStats, Usage
    from memory.interface.sizes import Budget, Size
    from memory.interface.streams import Event, StreamLike

    class HasDLPack(Protocol):
        def __dlpack__(self) -> Any: ...

    Memory: TypeAlias = HasDLPack | HasBuffer


class Alloc(Protocol):
    def __call__(
        self,
        place: PlaceLike,
        nbytes: int,
        /,
        *,
        stream: StreamLike | None = None,
        tag: str | None = None,
    ) -> Memory: ...


class AddReclaimer(Protocol):
    def __call__(self, callback: Reclaimer, /, *, tag: str | None = None) -> Callable[[], None]: ...


class Copy(Protocol):
    def __call__(
        self,
        dst: Any,
        src: Any,
        nbytes: int | None = None,
        /,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: StreamLike | None = None,
    ) -> Event | None: ...


class EmplaceDeviceContexts(Protocol):
    def __call__(
        self,
        contexts: MutableMapping[Place, ContextCell[Any]],
        places: Iterable[PlaceLike],
        make_context: Callable[[ContextParts], Any],
        /,
        *,
        own_stream: bool = False,
        stream_priority: int = 0,
    ) -> None: ...


class Record(Protocol):
    def __call__(self, *, stacks: bool = False, max_events: int = 1_000_000) -> Trace: ...


class Install(Protocol):
    def __call__(
        self,
        *,
        torch: bool = True,
        numpy: bool = True,
        devices: bool = False,
        loaders: bool = False,
    ) -> AbstractContextManager[object, None]: ...


WITH_KEYWORDS: dict[str, type] = {
    "alloc": Alloc,
    "add_reclaimer": AddReclaimer,
    "copy": Copy,
    "emplace_device_contexts": EmplaceDeviceContexts,
    "record": Record,
    "install": Install,
}


@attrs.frozen(kw_only=True)
class MemoryMethods:
    """The table. A slot is always given all the arguments of the plain function of its name,
    but for `reclaim`, which reaches our allocator by itself.

    Example: `MemoryUtils.instance().init(MemoryMethods(alloc=my_alloc))`.
    """

    # The allocator facade. `alloc` may return anything that `Allocation.wrap` takes.
    alloc: Alloc | None = None
    allocator_facade: Callable[[], AllocatorFacade] | None = None
    release: Callable[[PlaceLike | None], int] | None = None

    # Copy.
    copy: Copy | None = None
    record_stream: Callable[[Any, StreamLike], None] | None = None
    in_same_stream: Callable[[Any, StreamLike], bool] | None = None

    # Counters.
    stat_current: Callable[[str, PlaceLike], int] | None = None
    stat_peak: Callable[[str, PlaceLike], int] | None = None
    reset_peak: Callable[[PlaceLike], None] | None = None
    counter: Callable[[str, PlaceLike], Counter] | None = None
    stats: Callable[[PlaceLike], Stats] | None = None
    measure: Callable[[PlaceLike, str], Measurement] | None = None
    usage: Callable[[PlaceLike], Usage] | None = None
    headroom: Callable[[PlaceLike], int] | None = None

    # Contexts.
    emplace_device_contexts: EmplaceDeviceContexts | None = None
    init_devices: Callable[[Iterable[PlaceLike]], None] | None = None
    device_info: Callable[[Place], DeviceInfo] | None = None
    get_backend: Callable[[PlaceLike], Backend] | None = None
    places: Callable[[], list[Place]] | None = None
    current_place: Callable[[PlaceLike | int | None], Place] | None = None
    set_current: Callable[[PlaceLike | int], None] | None = None
    use: Callable[[PlaceLike | int], AbstractContextManager[Place]] | None = None

    # Extras: limits.
    set_limit: Callable[[PlaceLike, Size | None], None] | None = None
    get_limit: Callable[[PlaceLike], int | None] | None = None
    add_reclaimer: AddReclaimer | None = None
    last_oom: Callable[[], Refusal | None] | None = None
    tag: Callable[[str, Budget | EllipsisType], TagScope] | None = None
    tag_stats: Callable[[PlaceLike], dict[str, TagStats]] | None = None

    # Extras: what a Buffer calls to change its size in place, for addresses of its own, and sleep.
    grow_buffer: Callable[[Allocation, int, str | None, Callable[[], None]], None] | None = None
    reserve_buffer: (
        Callable[[PlaceLike, int, StreamLike | None, str | None], tuple[Allocation, Reservation]]
        | None
    ) = None
    sleep: Callable[[str, bool, PlaceLike | None, StreamLike | None], Event | None] | None = None
    wake: Callable[[str, StreamLike | None], Event | None] | None = None

    # Extras: the features.
    install: Install | None = None
    uninstall: Callable[[], None] | None = None
    record: Record | None = None
    snapshot: Callable[[], dict[str, Any]] | None = None
    check: Callable[[], None] | None = None
    job_stats: Callable[[], JobStats] | None = None
    past_soft_limit: Callable[[], bool] | None = None
    prometheus_collector: Callable[[], Any] | None = None

    # Extras: what a repeated `memory.init(**options)` calls, and `memory.shutdown()`.
    configure: Callable[..., None] | None = None
    """Applies the options of a repeated `init`."""
    close: Callable[[], None] | None = None
    """Runs in `shutdown`, once the table is empty."""

    def __attrs_post_init__(self) -> None:
        for name in SLOTS:
            slot = getattr(self, name)
            if slot is not None and not callable(slot):
                raise InvalidTypeError(f"the slot {name!r} must be callable or None, got {slot!r}")


SLOTS = tuple(attrs.fields_dict(MemoryMethods))
