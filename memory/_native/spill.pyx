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


def may_spill(u64 nbytes):
    return core.spill.may_spill(nbytes)


def would_spill(u64 nbytes, bint lasts):
    cdef core.Outlook outlook = core.Outlook.Lasting if lasts else core.Outlook.Brief
    cdef bint has_room
    if not core.spill.may_spill(nbytes):
        return False
    with nogil:
        has_room = core.spill.has_room(nbytes, outlook)
    return not has_room


def make_room(u64 nbytes):
    """For memory that cannot spill, as far as that is safe."""
    with nogil:
        core.spill.make_room(nbytes, core.Outlook.Uncertain)


def note_on_disk(u64 nbytes):
    core.spill.note_on_disk(nbytes)


def why_no_fork():
    """Empty if the disk has room for the copies that a fork would get."""
    cdef string why
    with nogil:
        why = core.spill.why_no_fork()
    return decode(why)
