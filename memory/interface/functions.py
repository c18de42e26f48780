"""A plain function for each slot. Each follows the table as it is at the time of the call."""

# A function here is what gives its slot a type, so the slot's result needs no second one.
# mypy: warn-return-any=False

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from memory._errors import NotInitializedError
from memory._native.dispatch import Shortcut
from memory._native.handles import know_interface
from memory._native.operands import locate
from memory._native.signals import Ignoring
from memory._native.tensors import is_torch_tensor
from memory._torch_private import compile_as, compile_as_constant, compiles_one_graph
from memory.interface.place import CPU, Place
from memory.interface.table import utils as _utils
from memory.interface.tag_scopes import EarlyTag
from memory.interface.threads import choice, reclaiming

if TYPE_CHECKING:
    from memory._native.handles import Allocation
    from memory.interface.backend import Backend
    from memory.interface.place import PlaceLike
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
        WithBlock,
    )
    from memory.interface.records import DeviceInfo, JobStats, Refusal, Stats, TagStats, Usage
    from memory.interface.sizes import Budget, Size
    from memory.interface.streams import Event, StreamLike

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


def _hot(function: F) -> F:
    """The usual call, with just the required arguments, reaches the slot with no Python frame."""
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    return cast(F, functools.update_wrapper(Shortcut(function, _utils, required), function))


@_hot
def alloc(
    place: PlaceLike,
    nbytes: int,
    *,
    stream: StreamLike | None = None,
    tag: str | None = None,
    reclaim: bool = True,
) -> Allocation:
    """An aligned block with undefined contents: `memory.alloc("cpu", 1024)`.

    It is for use on `stream`, by default the current one, and is charged to `tag`. With
    `reclaim=False` it is refused at once if there is no room.
    """
    if reclaim is True:
        return _utils.alloc(place, nbytes, stream=stream, tag=tag)
    return reclaiming(reclaim, lambda: _utils.alloc(place, nbytes, stream=stream, tag=tag))


def allocator_facade() -> AllocatorFacade:
    """To get, wrap or replace a place's allocator: `memory.allocator_facade().get("cpu")`."""
    return _utils.allocator_facade()


def add_reclaimer(callback: Reclaimer, *, tag: str | None = None) -> Callable[[], None]:
    """Have `callback(place, nbytes)` free something before an allocation fails.

    It is called again for as long as each call frees memory and the request still does not fit.
    Give the `tag` whose blocks it frees to have it called for that tag's budget too.
    Returns a function that removes it: `remove = memory.add_reclaimer(evict)`.
    """
    return _utils.add_reclaimer(callback, tag=tag)


def release(place: PlaceLike | None = None) -> int:
    """Give back the cache of one place, or of all in use, and say how many bytes.

    On an accelerator, torch's cache goes too. If a stream still uses freed blocks, it waits for
    that stream: on a host place for at most 0.1 s, and never for a paused `sim` stream.
    """
    return _utils.release(place)


def set_limit(place: PlaceLike, limit: Size | None) -> None:
    """Cap `allocated`: `memory.set_limit("cpu", "8GiB")`, or "50%". None lifts the cap.

    It holds for this process, and keeps `reserved` near it. The cache does not count against it.
    """
    _utils.set_limit(place, limit)


def get_limit(place: PlaceLike) -> int | None:
    """The cap in bytes, or None."""
    return _utils.get_limit(place)


@_hot
def copy(
    dst: Any,
    src: Any,
    nbytes: int | None = None,
    *,
    dst_offset: int = 0,
    src_offset: int = 0,
    stream: StreamLike | None = None,
) -> Event | None:
    """Copy bytes between handles, contiguous tensors, arrays and bytes-likes, on any places.

    Without `nbytes` it copies the rest of `src`. With no stream it is complete on return. With one
    it is queued behind the current stream: `memory.copy(a, b, stream=s).synchronize()`.

    A queued copy keeps both ends alive. Bounds are checked. An overlap behaves as in `memmove`.
    """
    return _utils.copy(
        dst, src, nbytes, dst_offset=dst_offset, src_offset=src_offset, stream=stream
    )


def record_stream(memory: Any, stream: StreamLike) -> None:
    """Keep a handle's or tensor's block from reuse until `stream` is past the moment of its free.

    It is `Tensor.record_stream` for any handle, tensor or slice, and for any kind of stream.
    """
    _utils.record_stream(memory, stream)


def in_same_stream(memory: Any, stream: StreamLike) -> bool:
    """Whether one of our blocks was allocated for `stream`, and so needs no `record_stream`."""
    return _utils.in_same_stream(memory, stream)


@_hot
def stat_current(stat: str, place: PlaceLike) -> int:
    """Bytes now: `memory.stat_current("allocated", "cpu")`.

    The stats are allocated, reserved, and on accelerators torch_allocated and torch_reserved.
    """
    return _utils.stat_current(stat, place)


@_hot
def stat_peak(stat: str, place: PlaceLike) -> int:
    """The most bytes since the start, or since `reset_peak`."""
    return _utils.stat_peak(stat, place)


def reset_peak(place: PlaceLike) -> None:
    """Set our peaks, those of tags too, to the current values. Open `measure`s keep theirs.

    torch's own peaks are left alone.
    """
    _utils.reset_peak(place)


def counter(stat: str, place: PlaceLike) -> Counter:
    """A live handle on a stat: `memory.counter("allocated", "cpu").current`."""
    return _utils.counter(stat, place)


def stats(place: PlaceLike) -> Stats:
    """All figures of a place: `memory.stats("cpu").reserved`."""
    return _utils.stats(place)


def measure(place: PlaceLike, stat: str = "allocated") -> Measurement:
    """A scope with its own `peak` and `delta`: `with memory.measure("cpu") as m: ...`.

    The peak is above the value at its start. Scopes nest and overlap freely. Measuring a `torch_*`
    stat resets torch's own peak.
    """
    return _utils.measure(place, stat)


def usage(place: PlaceLike) -> Usage:
    """`(free, total)` bytes of the device, within any container limit. Never cached."""
    return _utils.usage(place)


def headroom(place: PlaceLike) -> int:
    """The bytes that one more request could get: `blocks = memory.headroom("cuda") // size`.

    It weighs the limit, the budgets of the open tags, the device and the job. Cached memory
    counts as free if it could go back, and host memory as taken even before it is written.
    """
    return _utils.headroom(place)


def last_oom() -> Refusal | None:
    """This thread's latest refusal, of a tensor or an array too: `memory.last_oom().requested`.

    Inside a reclaimer it is the one that the reclaimer is asked to avert.
    """
    return _utils.last_oom()


def job_stats() -> JobStats:
    """Every process of the job, sampled now. It needs `init(job=True)` or `run`.

    It takes some milliseconds, so call it once a step and not in an inner loop.
    """
    return _utils.job_stats()


def past_soft_limit() -> bool:
    """Whether the job has passed its soft limit: `if memory.past_soft_limit(): save_and_stop()`.

    It is as cheap as reading a counter, and stays true. With no soft limit it is false.
    """
    return _utils.past_soft_limit()


def prometheus_collector() -> Any:
    """For prometheus_client: `REGISTRY.register(memory.prometheus_collector())`."""
    return _utils.prometheus_collector()


def tag(name: str, limit: Budget | EllipsisType = ...) -> TagScope:
    """Charge allocations to a name: `with memory.tag("kv", limit="2GiB"): ...`, or as a decorator.

    Tags follow `contextvars`, so each asyncio task has its own. The limit belongs to the name,
    and lasts until changed; None lifts it. It holds on each place, or on those that it names:
    `limit={"cuda": "8GiB"}`. A function may be decorated before `init`.
    """
    if not _utils.initialized and isinstance(name, str):
        return EarlyTag(name, limit)
    return _utils.tag(name, limit)


def _tag_when_compiling(name: str, limit: Budget | EllipsisType = ...) -> object:
    """A graph allocates when it sees fit, so it has no scopes. Otherwise the graph breaks here."""
    return nullcontext() if compiles_one_graph() else _utils.tag(name, limit)


compile_as(tag, _tag_when_compiling)


def tag_stats(place: PlaceLike) -> dict[str, TagStats]:
    """Bytes by tag, largest first: `memory.tag_stats("cpu")["kv"].peak`."""
    return _utils.tag_stats(place)


def record(*, stacks: bool = False, max_events: int = 1_000_000) -> Trace:
    """Record the newest events on all places: `with memory.record(stacks=True) as trace: ...`."""
    return _utils.record(stacks=stacks, max_events=max_events)


def snapshot() -> dict[str, Any]:
    """The segments and blocks of all places now, in torch's snapshot format."""
    return _utils.snapshot()


def check() -> None:
    """Under `init(debug=True)`: raise CorruptionError for stray writes since the last call."""
    _utils.check()


def install(
    *, torch: bool = True, numpy: bool = True, devices: bool = False, loaders: bool = False
) -> WithBlock:
    """Put ordinary CPU tensors and arrays on the `cpu` pool, from now on.

    With `devices`, ordinary CUDA, ROCm and XPU tensors are counted and limited too. With `loaders`,
    DataLoader batches travel through the `shared` pool. It also serves as a scope, which nests:
    `with memory.install(): ...`.
    """
    # A plain call, since Python checks for signals after one with `**`, and would lose the scope.
    return _utils.install(torch=torch, numpy=numpy, devices=devices, loaders=loaders)


def uninstall() -> None:
    """Undo every `install`. Tensors and arrays made meanwhile stay valid."""
    _utils.uninstall()


def init_devices(places: Iterable[PlaceLike]) -> None:
    """Start the drivers of these places now, not on first use."""
    _utils.init_devices(places)


def device_info(place: PlaceLike | int | None = None) -> DeviceInfo:
    """A device's properties, cached. By default it is the current one.

    An int is an index of the current accelerator's kind.
    """
    try:
        return _infos[_utils.current_place(None) if place is None else place]
    except (KeyError, TypeError, NotInitializedError):
        pass
    return _look_up_info(place)


def _look_up_info(place: PlaceLike | int | None, chosen: str = "") -> DeviceInfo:
    resolved: Any = place
    with Ignoring(NotInitializedError):  # the slot below has the better message
        resolved = _utils.current_place(place)
    found = _infos.get(resolved) or _utils.device_info(resolved)
    _infos[resolved] = found
    is_fixed = not isinstance(place, numbers.Integral | int | None) and Place.of(place) is resolved
    if is_fixed and len(_infos) < 1024:
        _infos[place] = found
    return found


def _info_when_compiling(place: PlaceLike | int | None = None) -> DeviceInfo:
    if isinstance(place, Place):
        place = place.kind if place.index is None else f"{place.kind}:{place.index}"
    # Reading the label, and torch's current device, makes it compile again after a switch.
    found = _look_up_info(place, choice.label)
    if found.place.kind in ("cuda", "xpu"):
        import torch

        getattr(torch, found.place.kind).current_device()
    return found


_infos: dict[object, DeviceInfo] = {}  # by the spellings that always mean the same device
_utils.watch(_infos.clear, "device_info")
compile_as(device_info, _info_when_compiling)
compile_as_constant(_look_up_info)


def get_backend(place: PlaceLike) -> Backend:
    """The back end behind a place."""
    return _utils.get_backend(place)


def emplace_device_contexts(
    contexts: MutableMapping[Place, ContextCell[T]],
    places: Iterable[PlaceLike],
    make_context: Callable[[ContextParts], T],
    *,
    own_stream: bool = False,
    stream_priority: int = 0,
) -> None:
    """Put a lazy cell into `contexts` for each place that has none.

    `contexts[place].get()` calls `make_context` once, whatever the threads; a failure is tried
    again. The stream is the device's default one, unless `own_stream` or a priority is given.
    """
    _utils.emplace_device_contexts(
        contexts, places, make_context, own_stream=own_stream, stream_priority=stream_priority
    )


def places() -> list[Place]:
    """cpu, pinned and each accelerator, counted afresh and without starting a driver.

    `shared` and `disk` are always there, and are not listed.
    """
    return _utils.places()


@_hot
def current_place(place: PlaceLike | int | None = None) -> Place:
    """The present device that `place` means to this thread, by default its current one.

    That is the thread's choice, else the current accelerator, else the CPU. An int is an index of
    the current accelerator's kind. With no accelerator, 0 is the CPU.
    """
    return _utils.current_place(place)


def set_current(place: PlaceLike | int) -> None:
    """Make a device current for this thread, and not its stream: `memory.set_current("cuda:1")`."""
    _utils.set_current(place)


def use(place: PlaceLike | int) -> AbstractContextManager[Place]:
    """Switch the device, and not its stream, for a block: `with memory.use("cuda:1"):`."""
    return _utils.use(place)


def grow_buffer(buffer: Allocation, nbytes: int, tag: str | None, move: Callable[[], None]) -> None:
    """Give a Buffer's block this size, or else call `move`, which takes a new one."""
    _utils.grow_buffer(buffer, nbytes, tag, move)


def reserve_buffer(
    place: PlaceLike, max_nbytes: int, stream: StreamLike | None, tag: str | None
) -> tuple[Allocation, Reservation]:
    """An empty block at an address that has room for `max_nbytes`, and what manages its pages."""
    return _utils.reserve_buffer(place, max_nbytes, stream, tag)


def sleep(
    tag: str, keep: bool = True, *, to: PlaceLike | None = None, stream: StreamLike | None = None
) -> Event | None:
    """`Buffer.sleep` for every Buffer of a tag that can: `memory.sleep("engine", to="pinned")`.

    All of them sleep, or none. That includes those which only their tensors keep alive.
    """
    return _utils.sleep(tag, keep, to, stream)


def wake(tag: str, *, stream: StreamLike | None = None, reclaim: bool = True) -> Event | None:
    """`Buffer.wake` for every sleeping Buffer of a tag. All of them wake, or none."""
    return reclaiming(reclaim, _utils.wake, tag, stream)


def place_of(memory: Any) -> Place:
    """The place of a handle, tensor or array: `memory.place_of(x)`. It needs no table.

    Unlike `Tensor.device`, it tells `sim`, `pinned`, `shared` and `disk` tensors from `cpu` ones.
    """
    lease = locate(memory)
    if lease is not None:
        return lease.source.place
    return Place.of(memory.device) if is_torch_tensor(memory) else CPU


know_interface(_utils, place_of, CPU)
