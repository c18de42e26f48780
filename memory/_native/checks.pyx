"""The checks on sizes, shapes and names that guard the handles, and conversions of text."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index
from libc.stdint cimport uint64_t as u64
from libcpp.string cimport string

from memory._native.tensors cimport import_torch

import os

from memory._errors import InvalidTypeError, InvalidValueError

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(long long, long long, long long*)


cdef u64 as_size(value, str name) except? 0:
    cdef int overflow = 0
    number = value
    if type(value) is not int:
        try:
            number = None if isinstance(value, bool) else PyNumber_Index(value)
        except TypeError:
            number = None
        if number is None:
            raise InvalidTypeError(f"{name} must be an integer, got {value!r}")
    cdef long long size = PyLong_AsLongLongAndOverflow(number, &overflow)
    if size < 0:
        raise InvalidValueError(f"{name} must be from 0 to 2**63 - 1, got {value!r}")
    return size


def check_size(value, str name):
    return as_size(value, name)


cpdef str check_tag_name(name):
    if not isinstance(name, str):
        raise InvalidTypeError(f"a tag's name must be a string, got {name!r}")
    if not 0 < len(name) <= 200 or not name.isprintable():
        raise InvalidValueError(f"a tag's name must be 1 to 200 printable characters, got {name!r}")
    return str.__str__(name)


cdef char* non_null(u64 address) noexcept:
    """Empty blocks have address 0, which consumers of buffers take for an error."""
    return <char*>(address or 256)


cdef dict itemsizes = {None: 1}
cdef object last_dtype = None  # mostly the next one too, which spares a look-up
cdef u64 last_itemsize = 1


cdef u64 itemsize_of(dtype) except 0:
    global last_dtype, last_itemsize
    if dtype is not last_dtype:
        last_itemsize, last_dtype = find_itemsize(dtype), dtype
    return last_itemsize


cdef u64 find_itemsize(dtype) except 0:
    try:
        return itemsizes[dtype]
    except (KeyError, TypeError):
        pass
    torch = import_torch()
    quantized = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    if not isinstance(dtype, torch.dtype) or dtype in quantized:
        raise InvalidTypeError(f"dtype must be a torch.dtype that is not quantized, got {dtype!r}")
    size = itemsizes[dtype] = dtype.itemsize
    return size


cdef tuple as_dims(shape):
    if type(shape) is tuple:
        for dim in <tuple>shape:
            if type(dim) is not int:
                break
        else:
            return shape
    if not isinstance(shape, (tuple, list)):
        shape = (shape,)
    return tuple([as_size(dim, f"each dimension of {shape!r}") for dim in shape])


cdef u64 bytes_in(tuple dims, dtype) except? 0:
    cdef long long total = itemsize_of(dtype), length
    cdef int overflow = 0
    cdef bint empty = False
    for dim in dims:
        length = PyLong_AsLongLongAndOverflow(dim, &overflow)
        if length < 0:
            as_size(dim, f"each dimension of {dims!r}")
        empty |= length == 0
        if multiply_overflows(total, length or 1, &total):
            raise InvalidValueError(f"shape {dims!r} needs more than 2**63 - 1 bytes")
    return 0 if empty else total


cdef u64 span_of(u64 size, u64 offset, nbytes, str what) except? 0:
    """The length of a range within `size` bytes; None means the rest."""
    cdef u64 length = size - min(offset, size) if nbytes is None else as_size(nbytes, "nbytes")
    if offset > size or length > size - offset:
        raise InvalidValueError(
            f"{length} bytes at offset {offset} do not fit in {what}, which has {size}"
        )
    return length


cdef str decode(const string& text):
    return text.decode("utf-8", "replace")


cdef int check_errno(int error) except -1:
    if error:
        raise OSError(error, os.strerror(error))
    return 0


cdef string encode(str text):
    return text.encode("utf-8", "replace")
