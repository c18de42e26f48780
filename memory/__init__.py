"""One memory layer for frameworks built on PyTorch. Start with `memory.init()`.

The names in `__all__` are public, as is `memory.testing`. Imports point down this list:

    cli/, testing/, ext/   the commands; for users' tests; for other projects
    report/        offline: reading a trace, its findings, the page, replay
    job/           the supervisor of `run`, and a member's side of a job
    recording/     what runs in a program while it is recorded
    loader/        DataLoader batches
    shared/        the places `shared` and `disk`, their messages, and shared data sets
    hooks/         install(): ordinary tensors and arrays on our pools
    --- the core. The features above load on first use, from bootstrap.py or from here ---
    _lifecycle.py, bootstrap.py   init and shutdown; filling the table
    services/      what stands behind the slots, and their defaults
    allocators/    the facade, an arena for each place, and a class for each strategy
    backends/      a class for each kind of place
    interface/     Place, the table and its functions, Buffer, streams, Backend, records
    _native/       the handles, and the pool
    _shims/, _patches.py, _torch_private.py   all that reaches into other libraries

Importing it loads the interface and the handles, and neither torch nor any allocator.
"""

from memory import _forks
from memory._errors import (
    BackendError,
    CorruptionError,
    Error,
    FormatError,
    FreedError,
    InvalidTypeError,
    InvalidValueError,
    NotInitializedError,
    OutOfMemoryError,
    PlaceError,
    StateError,
    UnsupportedError,
)
from memory._lifecycle import init, is_initialized, shutdown
from memory._native.handles import Allocation, View, device_of, empty
from memory._native.signals import Undo
from memory.interface.backend import AddressRange, Backend, Span, register_backend
from memory.interface.buffer import Buffer
from memory.interface.functions import (
    add_reclaimer,
    alloc,
    allocator_facade,
    check,
    copy,
    counter,
    current_place,
    device_info,
    emplace_device_contexts,
    get_backend,
    get_limit,
    headroom,
    in_same_stream,
    init_devices,
    install,
    job_stats,
    last_oom,
    measure,
    past_soft_limit,
    place_of,
    places,
    prometheus_collector,
    record,
    record_stream,
    release,
    reset_peak,
    set_current,
    set_limit,
    sleep,
    snapshot,
    stat_current,
    stat_peak,
    stats,
    tag,
    tag_stats,
    uninstall,
    usage,
    use,
    wake,
)
from memory.interface.moving import move
from memory.interface.once import shared_once
from memory.interface.options import SimDevice
from memory.interface.place import Place, PlaceLike
from memory.interface.protocols import (
    Allocator,
    AllocatorFacade,
    ContextCell,
    ContextParts,
    Counter,
    Measurement,
    Trace,
)
from memory.interface.records import (
    DeviceInfo,
    JobStats,
    ProcessStats,
    Record,
    Refusal,
    SpillStats,
    Stats,
    TagStats,
    Usage,
)
from memory.interface.shared_list import SharedList
from memory.interface.signals import Scope
from memory.interface.sizes import format_size
from memory.interface.slots import MemoryMethods
from memory.interface.streams import Event, Stream, StreamLike
from memory.interface.table import MemoryUtils

# A `__getattr__` here would slow every `memory.name`, since CPython then stops caching lookups.
__all__ = [
    "AddressRange",
    "Allocation",
    "Allocator",
    "AllocatorFacade",
    "Backend",
    "BackendError",
    "Buffer",
    "ContextCell",
    "ContextParts",
    "CorruptionError",
    "Counter",
    "DeviceInfo",
    "Error",
    "Event",
    "FormatError",
    "FreedError",
    "InvalidTypeError",
    "InvalidValueError",
    "JobStats",
    "Measurement",
    "MemoryMethods",
    "MemoryUtils",
    "NotInitializedError",
    "OutOfMemoryError",
    "Place",
    "PlaceError",
    "PlaceLike",
    "ProcessStats",
    "Record",
    "Refusal",
    "Scope",
    "SharedList",
    "SimDevice",
    "Span",
    "SpillStats",
    "StateError",
    "Stats",
    "Stream",
    "StreamLike",
    "TagStats",
    "Trace",
    "Undo",
    "UnsupportedError",
    "Usage",
    "View",
    "add_reclaimer",
    "alloc",
    "allocator_facade",
    "check",
    "copy",
    "counter",
    "current_place",
    "device_info",
    "device_of",
    "emplace_device_contexts",
    "empty",
    "format_size",
    "get_backend",
    "get_limit",
    "headroom",
    "in_same_stream",
    "init",
    "init_devices",
    "install",
    "is_initialized",
    "job_stats",
    "last_oom",
    "measure",
    "move",
    "past_soft_limit",
    "place_of",
    "places",
    "prometheus_collector",
    "record",
    "record_stream",
    "register_backend",
    "release",
    "reset_peak",
    "set_current",
    "set_limit",
    "shared_once",
    "shutdown",
    "sleep",
    "snapshot",
    "stat_current",
    "stat_peak",
    "stats",
    "tag",
    "tag_stats",
    "uninstall",
    "usage",
    "use",
    "wake",
]


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext memory`."""
    with _forks.no_fork():
        from memory.ext.ipython import register

    register(shell)


# So that a pickle still loads after a module has moved. A compiled class cannot be changed.
for _each in map(globals().get, __all__):
    if (
        isinstance(_each, type)
        and _each.__module__.startswith(f"{__name__}.")
        and "_native" not in _each.__module__
    ):
        _each.__module__ = __name__
