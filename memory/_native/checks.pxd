from libc.stdint cimport uint64_t as u64
from libcpp.string cimport string


cdef extern from "Python.h":
    bint is_running "Py_IsInitialized"() nogil


cdef inline bint exiting() noexcept:
    return not is_running()


cdef u64 as_size(value, str name) except? 0
cpdef str check_tag_name(name)
cdef char* non_null(u64 address) noexcept
cdef u64 itemsize_of(dtype) except 0
cdef tuple as_dims(shape)
cdef u64 span_of(u64 size, u64 offset, nbytes, str what) except? 0
cdef str decode(const string& text)
cdef int check_errno(int error) except -1
cdef string encode(str text)
cdef u64 bytes_in(tuple dims, dtype) except? 0
