# Finding the tensors on an extent. torch keeps a count of them, and no list.

cdef extern from "python_state.hpp":
    list frozen_objects "dm::frozen_objects"(object of_type, list unfrozen)

cdef enum:
    FROZEN = 3  # the generation of gc.freeze()

cdef enum Depth:
    OBJECTS  # that Python has
    GRAPHS  # and what autograd has saved, which is slower


@cython.final
cdef class Found:
    """The tensors on one extent, which the caller has locked."""

    cdef Extent extent
    cdef dict tensors  # by id
    cdef Py_ssize_t count  # of all that there are
    cdef bint storage_is_held

    cdef bint has_all_tensors(self) noexcept:
        return len(self.tensors) >= self.count

    cdef bint is_complete(self) noexcept:
        """Whether nothing else uses the storage."""
        return self.has_all_tensors() and not self.storage_is_held

    cdef int add(self, tensor) except -1:
        self.tensors[id(tensor)] = tensor
        base = private.base(tensor)  # which may have had no Python object
        if base is not None and storage_of(base) == <u64>self.extent.aliases.storage:
            self.tensors[id(base)] = base
        return 0


cdef Found known_tensors(Extent extent):
    """Those that it remembers, with no search."""
    cdef Found found = Found.__new__(Found)
    found.extent, found.tensors = extent, {}
    found.count = extent.count_tensors(&found.storage_is_held)
    for tensor in () if extent.members is None else extent.members.tensors():
        if storage_of(tensor) == <u64>extent.aliases.storage:
            found.add(tensor)
    return found


cdef int search(list all_found, Depth depth) except -1:
    """Youngest first, since the whole heap takes some tens of milliseconds."""
    cdef Found found
    cdef dict wanted = {}
    for found in all_found:
        if not found.has_all_tensors():
            wanted[<u64>found.extent.aliases.storage] = found
    cdef list tensors = [], more
    for generation in (0, 1, 2, FROZEN):
        if wanted:
            more = tensors_in(generation)
            take_wanted(wanted, more)
            tensors += more
    if wanted and depth == GRAPHS:
        take_wanted(wanted, saved_for_backward(tensors))
    return 0


cdef list tensors_in(int generation):
    """No other code runs while it holds the rest, since a tuple that is being built must have no
    second reference."""
    if generation != FROZEN:
        objects = gc.get_objects(generation)
        return [each for each in objects if PyObject_TypeCheck(each, <PyTypeObject*>Tensor)]
    return frozen_objects(Tensor, gc.get_objects()) if gc.get_freeze_count() else []


cdef int take_wanted(dict wanted, list tensors) except -1:
    cdef Found found
    for tensor in tensors:
        found = wanted.get(storage := storage_of(tensor))
        if found is not None:
            found.add(tensor)
            if found.has_all_tensors():
                del wanted[storage]
    return 0


cdef list saved_for_backward(list tensors):
    cdef list saved = [], nodes = []
    cdef dict names = {}
    cdef set seen = {None}
    for tensor in tensors:
        if storage_of(tensor) and private.base(tensor) is None:
            nodes.append(tensor.grad_fn)
        elif storage_of(tensor):  # asking a view can raise
            nodes.append(private.base(tensor).grad_fn)
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        if type(node) not in names:
            names[type(node)] = [n for n in dir(node) if n.startswith(private.saved_prefix)]
        try:
            nodes += [each for each, _ in node.next_functions]
            for name in names[type(node)]:
                value = getattr(node, name)
                saved += [each.data for each in (value if type(value) is tuple else (value,))]
        except (AttributeError, RuntimeError):  # backward has run, and freed what it saved
            pass
    return [each for each in saved if PyObject_TypeCheck(each, <PyTypeObject*>Tensor)]


cdef tuple byte_range(tensor):
    """In its storage."""
    cdef u64 itemsize = tensor.element_size(), first = tensor.storage_offset(), last = first
    if not tensor.numel():
        return first * itemsize, first * itemsize
    for length, stride in zip(tensor.shape, tensor.stride()):
        last += (length - 1) * stride
    return first * itemsize, (last + 1) * itemsize
