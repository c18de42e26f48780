"""Has `Tensor.record_stream` work on our blocks. torch ignores a storage that it did not make."""

from __future__ import annotations

import threading
from typing import Any

import torch

from memory import _torch_private
from memory._native.handles import locate
from memory.backends.ordering import record_on


class _Thread(threading.local):
    recording = False  # we record a block that is torch's own through torch


_thread = _Thread()
_kernels: list[torch.library.Library] = []  # one for the process, which is never taken off


def see_record_stream() -> None:
    if not _kernels:
        _kernels.append(torch.library.Library("aten", "IMPL"))
        # Every call passes this key, which has no kernel of torch's for this operator.
        _kernels[0].impl("record_stream", _record_stream, "BackendSelect", with_keyset=True)


def _record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
    lease = None if _thread.recording or tensor.is_cpu else locate(tensor)
    ours = lease and lease.source.backend._wrap_torch_stream(stream)
    if ours is None:
        return _torch_private.record_stream_below(keys, tensor, stream)
    try:
        _thread.recording = True
        record_on(ours, lease, tensor)
    finally:
        _thread.recording = False
