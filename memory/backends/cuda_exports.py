"""Exports on CUDA and ROCm: to other libraries' streams, and to other processes."""

from __future__ import annotations

from typing import Any

import torch

from memory import _patches, _torch_private
from memory._errors import InvalidValueError, UnsupportedError
from memory._native.leases import Lease
from memory._native.operands import locate
from memory.backends.ordering import record_on
from memory.backends.torch_exports import TorchExports
from memory.interface.streams import Stream, is_external

_LEGACY, _PER_THREAD = 1, 2  # CUDA's handles for the two default streams


class CudaExports(TorchExports):
    def prepare(self) -> None:
        # torch shares only a pointer that its allocator gave out.
        _patches.SHARE_CUDA.apply(_share)

    def note_unknown_consumer(self, lease: Lease) -> None:
        """Other memory stays mapped after its free, as torch's own does."""
        if _has_own_addresses(lease):
            lease.use_on(lease.source.backend._torch.unknown_streams(lease.source.place.index))

    def note_consumer(self, lease: Lease, given: int | None) -> None:
        backend, index = lease.source.backend._torch, lease.source.place.index or 0
        handle = 0 if given in (None, _LEGACY) else given
        streams = (backend.default_stream(index), backend.current_stream(index), *backend.streams())
        for stream in streams:
            if stream.place.index == index and stream.ptr == handle and not is_external(stream):
                return None if stream is lease.stream else record_on(stream, lease, None)
        self.note_unknown_consumer(lease)

    def cuda_stream_handle(self, stream: Stream | None) -> int | None:
        return None if stream is None else int(stream.native.cuda_stream) or _LEGACY

    def order_consumer(self, own: Stream, options: dict[str, Any]) -> dict[str, Any]:
        backend, given = own.backend, options.get("stream")
        forbidden = (_LEGACY, _PER_THREAD) if torch.version.hip else (0,)
        if given is not None and (type(given) is not int or given < -1 or given in forbidden):
            raise InvalidValueError(f"DLPack has no stream {given!r} on {backend.kind}")
        if given == -1 or backend.capturing():  # a graph cannot wait for outside work
            return options | {"stream": -1}
        index, handle = own.place.index or 0, 0 if given in (None, _LEGACY) else given or 0
        if (consumer := backend.raw_stream(index, handle)) is None:
            return super().order_consumer(own, options)
        for producer in {own, backend.current_stream(index)}:
            if producer.native.cuda_stream != handle:
                consumer.wait(producer.record_event())
        return options | {"stream": -1}


def _has_own_addresses(lease: Lease) -> bool:
    return hasattr(lease.owner, "page_size")  # a PagedRange


class _Exporter:
    def __init__(self, address: int, nbytes: int, holder: object) -> None:
        self.holder = holder
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def bytes_at(device: torch.device, address: int, nbytes: int, holder: object) -> torch.Tensor:
    """A flat tensor on device memory. Its data pointer keeps `holder`, wherever torch moves it."""
    with torch.inference_mode(False), _torch_private.without_modes():
        return torch.as_tensor(_Exporter(address, nbytes, holder), device=device)


def _share(original: Any, storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """The segment is shared in its place, with an offset and a size that select the storage."""
    lease, stand_ins = None, vars(storage).setdefault("_memory_sent", [])
    if storage.device.type == "cuda" and storage.nbytes():
        lease = locate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
    if lease is None:
        return tuple(original(storage))
    if _has_own_addresses(lease):
        raise UnsupportedError(
            "a tensor on a Buffer with max_nbytes cannot be sent to another process, since CUDA's "
            "IPC does not cover virtual memory; send its clone()"
        )
    if not isinstance(handle := lease.owner.handle, torch.Tensor):
        # The pool's pages are virtual memory too, so it leaves them, as for `share_memory_`.
        storage.resize_(storage.nbytes())
        torch.cuda.current_stream(storage.device).synchronize()
        return tuple(original(storage))
    segment = handle.untyped_storage()
    # torch keeps this pointer, and so the block, until the receiver has let go.
    stand_in = bytes_at(
        storage.device, segment.data_ptr(), segment.nbytes(), lease
    ).untyped_storage()
    device, ipc_handle, _, offset, *rest = original(stand_in)
    stand_ins.append(stand_in)
    offset += storage.data_ptr() - segment.data_ptr()
    return (device, ipc_handle, storage.nbytes(), offset, *rest)
