"""Counting NVIDIA's devices without starting the driver, which would spoil every later fork."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys

from memory import _torch_private
from memory._native.signals import Ignoring

_ASK_THE_DRIVER = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if driver.cuInit(0) == 0:
    driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def count_without_driver() -> int:
    count = _torch_private.count_cuda_devices_without_driver()
    return count if count >= 0 else _count_in_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _count_in_child(visible: str | None) -> int:
    """Where NVML is missing, or cannot tell, as for the parts of a GPU under MIG."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    with Ignoring(OSError, TypeError, ValueError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER]
        return int(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)
    return 1  # there is a driver, and its first use will say if it has no device
