"""How the vendors behind torch differ, as data."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import attrs
import torch

from memory import _torch_private
from memory._native.signals import Ignoring
from memory.interface.records import Usage

Fields = dict[str, Any]


def _nested_stat(module: Any, index: int, stat: str, peak: bool) -> int:
    # memory_allocated() flattens and sorts the whole table to read one figure of it.
    table = module.memory_stats_as_nested_dict(index)
    return int(table[f"{stat}_bytes"]["all"]["peak" if peak else "current"]) if table else 0


@attrs.frozen(kw_only=True)
class Vendor:
    """A function here raises AttributeError or RuntimeError where a device lacks the feature."""

    kind: str  # also the name of its module in torch
    describe: Callable[[Any, int], Fields]
    usage: Callable[[Any, int], Usage] = lambda module, index: Usage(*module.mem_get_info(index))
    stat: Callable[[Any, int, str, bool], int] = _nested_stat
    has_context: Callable[[int], bool] = lambda index: True
    addressable: bool = True  # otherwise a storage's pointer is a handle, and cannot be offset
    streams: bool = True  # has devices and streams to choose among, with torch.cuda's calls
    stream_handle: Callable[[Any], int | None] = lambda stream: None  # the driver's own
    c10_device_type: int = -1  # if the shim can serve it
    is_built: Callable[[], bool] = lambda: False  # into torch's own libraries


def _describe_cuda(module: Any, index: int) -> Fields:
    card = module.get_device_properties(index)
    fields = {
        "name": card.name,
        "compute_units": card.multi_processor_count,
        "warp_size": card.warp_size,
        "total_memory": card.total_memory,
        "integrated": bool(card.is_integrated),
    }
    if torch.version.hip:
        return fields | {
            "vendor": "amd",
            "architecture": card.gcnArchName.partition(":")[0],
            "supports_bf16": True,
            "toolkit": torch.version.hip,
        }
    return fields | {
        "vendor": "nvidia",
        "architecture": f"sm_{card.major}{card.minor}",
        "capability": (card.major, card.minor),
        "supports_bf16": card.major >= 8,
        "toolkit": torch.version.cuda,
    }


def _describe_xpu(module: Any, index: int) -> Fields:
    card = module.get_device_properties(index)
    return {
        "vendor": "intel",
        "name": card.name,
        "architecture": f"xe_{card.architecture:x}",
        "compute_units": card.max_compute_units,
        "warp_size": max(card.sub_group_sizes, default=None),
        "total_memory": card.total_memory,
        "integrated": getattr(card, "is_integrated_gpu", None),  # newer than torch 2.10
        "supports_bf16": card.has_bfloat16_conversions,
        "toolkit": torch.version.xpu,
    }


def _describe_mps(module: Any, index: int) -> Fields:
    fields: Fields = {"vendor": "apple", "name": "", "architecture": "metal", "integrated": True}
    fields["total_memory"] = module.recommended_max_memory()
    fields["supports_bf16"] = torch.backends.mps.is_macos_or_newer(14, 0)
    fields["toolkit"] = platform.mac_ver()[0] or None
    with Ignoring(AttributeError, RuntimeError):
        fields["name"] = torch.backends.mps.get_name()
        fields["compute_units"] = torch.backends.mps.get_core_count()
    return fields


def _mps_usage(module: Any, index: int) -> Usage:
    total = module.recommended_max_memory()
    return Usage(max(total - module.driver_allocated_memory(), 0), total)


def _mps_stat(module: Any, index: int, stat: str, peak: bool) -> int:
    if peak:
        raise RuntimeError("torch keeps no peaks for it")
    allocated = stat == "allocated"
    return int(module.current_allocated_memory() if allocated else module.driver_allocated_memory())


VENDORS = {
    "cuda": Vendor(
        kind="cuda",
        describe=_describe_cuda,
        has_context=_torch_private.has_cuda_context,
        stream_handle=lambda stream: stream.cuda_stream,
        c10_device_type=1,
        is_built=torch.backends.cuda.is_built,
    ),
    "xpu": Vendor(
        kind="xpu",
        describe=_describe_xpu,
        stream_handle=lambda stream: stream.sycl_queue,
        c10_device_type=12,
        is_built=_torch_private.has_xpu,
    ),
    "mps": Vendor(
        kind="mps",
        describe=_describe_mps,
        usage=_mps_usage,
        stat=_mps_stat,
        addressable=False,
        streams=False,
    ),
}

_STREAM_CALLS = ("Stream", "current_stream", "stream", "device", "set_device", "is_initialized")


def private_use_vendor(kind: str) -> Vendor:
    """torch requires little of such a module, so it is asked once what it has."""

    def describe(module: Any, index: int) -> Fields:
        fields: Fields = {"vendor": kind, "name": "", "architecture": kind}
        with Ignoring(AttributeError):
            card = module.get_device_properties(index)
            fields["name"] = card.name
            fields["total_memory"] = card.total_memory
        return fields

    streams = all(hasattr(getattr(torch, kind), call) for call in _STREAM_CALLS)
    return Vendor(kind=kind, describe=describe, addressable=False, streams=streams)
