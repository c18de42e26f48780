"""Handles on memory that others have allocated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from memory._errors import InvalidTypeError, InvalidValueError, NotInitializedError
from memory._native.handles import Allocation, Handle
from memory._native.operands import operand
from memory._native.signals import Ignoring
from memory._native.tensors import is_torch_tensor
from memory._native.wrapping import Wrapper
from memory.backends import pending
from memory.backends.adoption import made_up_address
from memory.backends.devices import default_devices
from memory.backends.host import as_host
from memory.backends.ordering import make_for_stream, order_behind
from memory.backends.reuse import ReusePolicy
from memory.backends.torch_tensors import flat_bytes
from memory.interface import functions
from memory.interface.backend import Backend
from memory.interface.place import CPU, PINNED, Place
from memory.interface.streams import StreamLike
from memory.services.copying import span_of


def wrap(
    source: Any, on_free: Callable[[], object] | None, place: Place | None = None
) -> Allocation:
    """`place` says which of the places that look alike it is on."""
    if on_free is not None and not callable(on_free):
        raise InvalidTypeError(f"on_free must be callable or None, got {on_free!r}")
    pending.poll()
    source = _readable(source)
    given = operand(source, "the source", True)
    if place is None:
        place = functions.place_of(source)
        if place is CPU and is_torch_tensor(source) and source.is_pinned():
            place = PINNED
    backend = _backend_of(place)
    stream = None if place.is_host else backend.current_stream(place.index or 0)
    wrapper = _wrapper(place, backend, on_free is not None)
    lead = stream or backend.current_stream(0)
    for copy in given.copies_ahead(True, lead) or ():  # the new handle will not know of them
        order_behind(lead, copy.stream, copy.event, blocks=place.is_host)
    if not given.on_host and given.lease is not None and not given.lease.in_torch_storage:
        span = span_of(given, place)
        return wrapper.wrap(given, span.handle, span.address - span.offset, stream, on_free)
    if backend.host_visible or not given.nbytes:
        return wrapper.wrap(given, None, given.address, stream, on_free)
    if backend.addressable:
        return wrapper.wrap(given, flat_bytes(source), given.address, stream, on_free)
    if given.lease is not None:
        raise InvalidValueError(f"on {place}, a block cannot share its storage with another")
    block = wrapper.wrap_storage(flat_bytes(source), made_up_address(), stream)
    if on_free is not None:
        block.on_free(on_free)
    return block


def as_block(given: Any, wanted: Place, nbytes: int, stream: StreamLike | None) -> Allocation:
    """What a table's `alloc` has returned, once it has been checked."""
    try:
        block = given if isinstance(given, Allocation) else wrap(given, None)
    except InvalidTypeError:
        raise InvalidTypeError(
            "the slot 'alloc' must give a tensor, a writable buffer, a DLPack exporter or an "
            f"Allocation, got {type(given).__name__}"
        ) from None
    except InvalidValueError as error:
        raise InvalidValueError(f"the slot 'alloc' gave what cannot be used: {error}") from None
    if block.place is not wanted:
        backend = _backend_of(wanted)
        if wanted.index is None and block.place.kind != wanted.kind:
            wanted = Place(wanted.kind, backend.current_device())
        if block.place.is_host and backend.host_visible:
            block = wrap(block, None, wanted)
        elif wanted.index is not None:
            raise InvalidValueError(f"the slot 'alloc' was asked for {wanted}, and gave {block!r}")
    if block.nbytes < nbytes:
        raise InvalidValueError(
            f"the slot 'alloc' was asked for {nbytes} bytes, and gave {block!r}"
        )
    block._set_size(nbytes)
    lease = block._lease()
    if stream is not None and type(lease.source) is Wrapper:
        # The slot may have ignored it, and its allocator then knows nothing of that stream.
        ours = default_devices().stream(stream)
        if lease.stream is None:
            make_for_stream(lease, ours)
        elif ours is not lease.stream:
            lease.use_on(ours)
    return block


def _readable(source: Any) -> Any:
    """A DLPack exporter that is nothing else becomes a tensor."""
    if isinstance(source, Handle) or is_torch_tensor(source) or not hasattr(source, "__dlpack__"):
        return source
    with Ignoring(BufferError, TypeError, ValueError), memoryview(source):
        return source
    from torch.utils.dlpack import from_dlpack

    try:
        return from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise InvalidValueError(f"the source cannot be had through DLPack: {error}") from error


def _backend_of(place: Place) -> Backend:
    try:
        return functions.get_backend(place)
    except NotInitializedError:
        return default_devices().get_backend(place)


@functools.lru_cache(maxsize=32)
def _wrapper(place: Place, backend: Backend, calls_back: bool) -> Wrapper:
    """Whoever is called back may reuse the memory on any stream, so its own is waited for too."""
    host = as_host(backend)
    reuse = ReusePolicy(
        place=place,
        waits_for_own_stream=not host and (calls_back or not backend._torch),
        export_streams=host.export_streams if host else None,
    )
    return Wrapper(place, backend, reuse)
