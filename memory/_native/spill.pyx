"""Switching src/hooks/spill.hpp, and asking it."""

from libc.stdint cimport uint64_t as u64
from libcpp.string cimport string

from memory._native.cpp cimport hooks as core
from memory._native.checks cimport decode


def set_folder(bytes folder, bytes own_code):
    core.spill.set_folder(folder, own_code)


def folder():
    """Empty while nothing may spill."""
    return <bytes>core.spill.folder()


def is_spilled(u64 address):
    """Whether any of the tensor's or array's block that begins there is on a file."""
    return core.spill.is_spilled(address)


def would_spill(u64 nbytes):
    """Whether a temporary of that size would."""
    cdef bint has_room
    if not core.spill.may_spill(nbytes):
        return False
    with nogil:
        has_room = core.spill.has_room(nbytes, core.Outlook.Brief)
    return not has_room


def why_no_fork():
    """Empty if the disk has room for the copies that a fork would get."""
    cdef string why
    with nogil:
        why = core.spill.why_no_fork()
    return decode(why)
