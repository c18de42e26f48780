# src/shared/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.string cimport string

from memory._native.cpp.pool cimport *


cdef extern from "shared/sharing.hpp" namespace "dm" nogil:
    cppclass SharedPages(PageSource):
        SharedPages(string& folder) except +
        Pool* pool
        atomic[double] idle_seconds
        atomic[int] failure

    cppclass Ticket:
        u64 token
        u32 record, generation, seat, epoch, slot, serial

    cppclass Hold:
        Hold() except +
        Range addresses
        Block* block
        cbool is_sole()
        cbool allocate(SharedPages&, u64 nbytes, Reach) except +
        int send(Ticket&, int& descriptor)
        Ticket identify(int& descriptor)
        int receive(Ticket&, int descriptor, Pool& counting, cbool may_be_sent) except +

    void collect_shared()
    void start_collector()
    cbool is_held(Ticket&)
    cbool has_unread_messages()
    int try_sharing() except +

cdef extern from "os/disk.hpp" namespace "dm" nogil:
    u64 disk_room(string& folder)
    string why_not_a_disk(string& folder) except +
