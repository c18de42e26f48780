# The parts of src/record/ that work on a journal's packed events, as Cython sees them.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.map cimport map
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "<string_view>" namespace "std" nogil:
    cppclass string_view:
        string_view()
        string_view(const char*, size_t)

cdef extern from "record/folding.hpp":
    pass

cdef extern from "record/remains.hpp" namespace "dm" nogil:
    cppclass Entry:
        u64 stamp, address, size
        u32 stack, tags, place, stream

    cppclass Packer:
        u64 count()
        string take() except +

    cppclass Unpacker:
        Unpacker(string_view)
        const Entry* next()

    cppclass Fold:
        Fold(u64 end, u64 most) except +
        cbool begin_pass() except +
        void feed(string_view) except +
        Packer output
        map[u32, int64_t] removed
        u64 peak

    cppclass Piece "dm::Remains::Piece":
        Entry birth
        u64 size
        cbool starts_segment

    cppclass Remains:
        void feed(string_view) except +
        vector[Piece] pieces(u64 most) except +
