"""Has `Tensor.record_stream` work on our blocks. torch ignores a storage that it did not make."""

from __future__ import annotations

import threading
from typing import Any

import torch

from memory import _patches, _torch_private
from memory._native.operands import locate
from memory.backends.ordering import record_on


class _Thread(threading.local):
    recording = False  # we record a block that is torch's own through torch


_thread = _Thread()


def see_record_stream() -> None:
    _patches.RECORD_STREAM.apply(_record_stream)


def _record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
    lease = None if _thread.recording or tensor.is_cpu else locate(tensor)
    backend = lease and lease.source.backend._torch
    if not backend:
        return _torch_private.record_stream_below(keys, tensor, stream)
    try:
        _thread.recording = True
        record_on(backend.wrap_stream(stream), lease, tensor)
    finally:
        _thread.recording = False
