"""The supervisor's side of a job. It loads no other module of ours, so that `run` starts fast."""

cimport cython
from libc.stdint cimport uint32_t as u32
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp cimport job as core

import os

cdef extern from "<sys/prctl.h>":
    int prctl(int, ...)
    enum: PR_SET_CHILD_SUBREAPER, PR_SET_NAME


cdef str text_of(const string& text):
    return text.decode("utf-8", "replace")


def container_size():
    """Or the machine's."""
    cdef unique_ptr[core.Container] container
    container.reset(new core.Container())
    return container.get().size


def become_supervisor(bytes name):
    """Orphans among its descendants become this process's children, and it takes the name."""
    prctl(PR_SET_CHILD_SUBREAPER, 1UL, 0UL, 0UL, 0UL)
    prctl(PR_SET_NAME, <char*>name, 0UL, 0UL, 0UL)


@cython.final
cdef class Watch:
    """Founds a job of this process's descendants."""

    cdef core.Watch* c

    def __cinit__(self, limit, soft_limit, bint records, str for_members, bytes spill_folder):
        cdef core.Settings settings
        settings.is_supervised, settings.with_channels = True, records
        settings.limit = core.UNLIMITED if limit is None else limit
        settings.soft_limit = core.UNLIMITED if soft_limit is None else soft_limit
        settings.for_members = for_members.encode()
        settings.spill_folder = spill_folder
        self.c = new core.Watch()
        if error := self.c.start(settings):
            raise OSError(error, os.strerror(error))

    def __dealloc__(self):
        if self.c != NULL:
            self.c.stop(0)
            del self.c

    @property
    def address(self):
        cdef core.JobAddress* address = &self.c.address
        return address.pid, address.started, address.thread, address.descriptor

    @property
    def start_ns(self):
        return self.c.file.get().table().hub.start_ns

    @property
    def version(self):
        return self.c.version()

    def wait_for_change(self, u32 version, double seconds):
        """For one thread alone. `stop` is a change too."""
        with nogil:
            self.c.wait_for_change(version, seconds)

    def set_children(self, u32 command, int soft_signal, u32 helper):
        self.c.file.get().table().helper.store(helper)
        self.c.set_command(command, soft_signal)

    def stop(self, u32 killed):
        with nogil:
            self.c.stop(killed)

    def history(self):
        return text_of(self.c.history())

    def take_obstacles(self):
        return [text_of(each) for each in self.c.take_obstacles()]

    def closings(self):
        return [text_of(each) for each in self.c.closings()]


@cython.final
cdef class Drain:
    """One thread at a time may use it, but for `wake`."""

    cdef unique_ptr[core.Drain] c

    def __cinit__(self, Watch watch not None):
        self.c.reset(new core.Drain(watch.c.file))

    def wake(self):
        self.c.get().wake()

    def take(self, double seconds):
        """It waits that long first, unless a member's ring is filling up."""
        cdef vector[core.Load] loads
        cdef core.Load* each
        with nogil:
            self.c.get().wait(seconds)
            loads = self.c.get().take()
        found = []
        for i in range(loads.size()):
            each = &loads[i]
            found.append((
                each.serial - 1, each.pid, text_of(each.name), each.notes, each.events, each.count,
                each.lost, each.is_last,
            ))
        return found

    def heaps(self):
        """A pid, a site as JSON and its bytes, for the largest sites of each member."""
        cdef vector[core.Holding] found = self.c.get().heaps()
        return [(found[i].pid, found[i].site, found[i].bytes) for i in range(found.size())]

    def close(self):
        self.c.get().close()
