"""Lets native code, which runs no Python, read the size of Arrow's pool, empty its cache, and
sample what it hands out."""

import ctypes
import sys

from memory._native.job import follow_arrow
from memory._native.record import sample_arrow
from memory._native.signals import Ignoring

_DEFAULT_POOL = "_ZN5arrow19default_memory_poolEv"
_SAMPLE_VTABLE = "_ZTVN5arrow17LoggingMemoryPoolE"
_READ = "_ZNK5arrow17LoggingMemoryPool15bytes_allocatedEv"
_RELEASE = "_ZN5arrow17LoggingMemoryPool13ReleaseUnusedEv"
_SAMPLED = [
    f"_ZN5arrow17LoggingMemoryPool{name}"
    for name in ("8AllocateEllPPh", "10ReallocateElllPPh", "4FreeEPhll")
]
_VTABLE_HEADER, _MOST_METHODS = 2, 24


def count_its_pool() -> None:
    """The methods are virtual, and their slots differ between releases. A class that Arrow exports
    by name shows which they are. With a build that has none, the pool stays in `other`."""
    with Ignoring(AttributeError, KeyError, OSError, ValueError):
        library = ctypes.CDLL(sys.modules["pyarrow.lib"].__file__)
        sample = (ctypes.c_void_p * _MOST_METHODS).in_dll(library, _SAMPLE_VTABLE)[_VTABLE_HEADER:]
        default_pool = library[_DEFAULT_POOL]
        default_pool.restype = ctypes.c_void_p
        pool = default_pool()
        vtable = ctypes.c_size_t.from_address(pool).value

        def slot(symbol: str) -> int:
            index = sample.index(ctypes.cast(library[symbol], ctypes.c_void_p).value)
            return vtable + index * ctypes.sizeof(ctypes.c_void_p)

        def method(symbol: str) -> int:
            return ctypes.c_size_t.from_address(slot(symbol)).value

        follow_arrow(pool, method(_READ), method(_RELEASE) if hasattr(library, _RELEASE) else 0)
        sample_arrow(*map(slot, _SAMPLED))
