"""Steering CUDA from a test, the same way on a GPU and over the simulated driver."""

import contextlib
import ctypes
import functools
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from helpers import child

KIND = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
NVIDIA = KIND == "cuda" and not torch.version.hip
# The simulated driver's controls, or None on hardware.
simulator = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "simulated_started") else None
if simulator:
    simulator.simulated_take_fault.restype = ctypes.c_char_p
    simulator.simulated_used.restype = simulator.simulated_registered_bytes.restype = ctypes.c_int64

nvidia = pytest.mark.skipif(not NVIDIA, reason="needs CUDA")
simulated = pytest.mark.skipif(not simulator, reason="steers the simulated driver")
kernels = pytest.mark.skipif(bool(simulator), reason="needs a real kernel")
two_devices = pytest.mark.skipif(
    not NVIDIA or torch.cuda.device_count() < 2, reason="needs two CUDA devices"
)


@functools.cache
def library(name):
    """By its name in the CUDA runtime or driver."""
    if name.startswith(("cuda", "simulated_")):
        return getattr(simulator or ctypes.CDLL(torch._C.__file__), name)
    return getattr(ctypes.CDLL("libcuda.so.1"), name)


def call(name, *args):
    """Gives the error code. Each int is passed as 64 bits."""
    return library(name)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in args))


def handle_of(stream):
    return getattr(stream, "native", stream).cuda_stream


def memset(address, value, nbytes, stream):
    """Work that neither we nor torch know of."""
    assert call("cudaMemsetAsync", address, value, nbytes, handle_of(stream)) == 0


def memcpy(dst, src, nbytes, stream_handle):
    assert call("cudaMemcpyAsync", dst, src, nbytes, 4, stream_handle) == 0


_flags = []  # kept, since a stream may read one at any later time


def _pause(stream, seconds):
    """Gives the word that ends the pause once it is 1, and a timer that makes it so."""
    _flags.append(flag := torch.zeros(1, dtype=torch.int32, pin_memory=True))
    assert call("cuStreamWaitValue32_v2", handle_of(stream), flag.data_ptr(), 1, 0) == 0
    word = ctypes.c_int32.from_address(flag.data_ptr())
    timer = threading.Timer(seconds, setattr, (word, "value", 1))
    timer.start()
    return word, timer


@contextlib.contextmanager
def paused(stream):
    """Holds back the stream's later work. Waiting for it meanwhile fails the test."""
    word, watchdog = _pause(stream, 5)
    try:
        yield
        assert not word.value, "something waited for a paused stream"
    finally:
        watchdog.cancel()
        word.value = 1


def delay(stream, seconds=0.1):
    """Holds it back for a moment, for calls that ought to wait."""
    _pause(stream, seconds)


def external_stream():
    handle = ctypes.c_void_p()
    assert call("cudaStreamCreateWithFlags", ctypes.byref(handle), 1) == 0
    return torch.cuda.ExternalStream(handle.value)


def take_faults():
    return [text.decode() for text in iter(simulator.simulated_take_fault, None)]


@contextlib.contextmanager
def planned_error(name, code, times=1):
    simulator.simulated_plan_error(name.encode(), code, times)
    try:
        yield
    finally:
        simulator.simulated_plan_error(name.encode(), 0, 0)


def gpu_child(code, **env):
    """`child`, with this module and the usual imports at hand, and torch's log lines off."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    start += "import os, pytest, torch, device_contexts, memory\nfrom helpers import *\n"
    return child(start + textwrap.dedent(code), env={"TORCH_CPP_LOG_LEVEL": "ERROR"} | env)
