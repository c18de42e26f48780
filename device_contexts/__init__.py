"""Device contexts: one way to write code for any device. Call `memory.init()` first.

It is built on the public names of `memory` alone, and reaches allocators only through its table.
"""

from device_contexts._context import DeviceContext
from device_contexts._descriptor import DeviceDescriptor
from device_contexts._dispatch import DispatchStub
from device_contexts._pool import DeviceContextPool, freest, get
from device_contexts._ranks import RankStats, gather_stats, set_rank_place
from memory import DeviceInfo, current_place, places, set_current, use
from memory import device_info as info

__all__ = [
    "DeviceContext",
    "DeviceContextPool",
    "DeviceDescriptor",
    "DeviceInfo",
    "DispatchStub",
    "RankStats",
    "current_place",
    "freest",
    "gather_stats",
    "get",
    "info",
    "places",
    "set_current",
    "set_rank_place",
    "use",
]

# So that a pickle still loads after a module has moved.
for _each in (DeviceContext, DeviceContextPool, DeviceDescriptor, DispatchStub, RankStats):
    _each.__module__ = __name__
