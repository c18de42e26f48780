"""Lets the job's thread, which runs no Python, read the size of Arrow's memory pool."""

import ctypes
import sys

from memory._native.job import read_arrow_through
from memory._native.signals import Ignoring

_DEFAULT_POOL = "_ZN5arrow19default_memory_poolEv"
_SAMPLE_VTABLE = "_ZTVN5arrow17LoggingMemoryPoolE"
_SAMPLE_METHOD = "_ZNK5arrow17LoggingMemoryPool15bytes_allocatedEv"
_VTABLE_HEADER, _MOST_METHODS = 2, 24


def count_its_pool() -> None:
    """`bytes_allocated` is virtual, and its slot differs between releases. A class that Arrow
    exports by name shows which it is. With a build that has none, the pool stays in `other`."""
    with Ignoring(AttributeError, KeyError, OSError, ValueError):
        library = ctypes.CDLL(sys.modules["pyarrow.lib"].__file__)
        sample = (ctypes.c_void_p * _MOST_METHODS).in_dll(library, _SAMPLE_VTABLE)
        method = ctypes.cast(library[_SAMPLE_METHOD], ctypes.c_void_p).value
        slot = sample[_VTABLE_HEADER:].index(method)
        default_pool = library[_DEFAULT_POOL]
        default_pool.restype = ctypes.c_void_p
        pool = default_pool()
        vtable = ctypes.POINTER(ctypes.c_void_p).from_address(pool)
        read_arrow_through(vtable[slot], pool)
