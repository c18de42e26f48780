"""Tags, their sets, and the scopes that open them in a `contextvars` context."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.stdint cimport uint32_t as u32, uint64_t as u64

from memory._native.cpp cimport pool as core, hooks
from memory._native.checks cimport check_tag_name, decode

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)
    int PyGC_Disable()
    int PyGC_Enable()
    PyObject* find_item "PyDict_GetItemWithError"(object, object)
    int read_variable "PyContextVar_Get"(object, PyObject* default, PyObject** value) except -1

cdef extern from "cpython/interpreter.hpp":
    void dm_read_interpreter(object tags_variable, Py_ssize_t offset) except *
    void dm_note_open_tags()

cdef enum:
    REMEMBERED = 4096  # an idle set is kept until this many new ones have been made

cdef dict tags = {}  # TagNames, by name
cdef list spare_tag_ids = []
cdef object tags_variable = None  # its value is an OpenTags, or None


@cython.final
@cython.no_gc
cdef class TagName:
    """`forget_idle_tags` alone frees what it points to, and not while someone holds this."""


cpdef TagName tag_named(str name):
    cdef TagName made
    if name not in tags:
        made = TagName.__new__(TagName)
        made.c = new core.Tag()
        made.c.name = <bytes>name.encode()
        made.c.id = spare_tag_ids.pop() if spare_tag_ids else len(tags)
        tags[name] = made
    return tags[name]


cdef str tag_name(const core.Tag* tag):
    return decode(tag.name)


cdef object limit_or_none(u64 limit):
    return None if limit == core.UNLIMITED else limit


def is_known_tag(str name):
    return name in tags


def set_tag_limit(str name, limit):
    if limit is not None or name in tags:
        tag_named(name).c.limit.store(core.UNLIMITED if limit is None else limit)


@cython.final
@cython.no_gc
cdef class TagSet:
    """Distinct names, outermost first. There is one for each such list."""

    cdef inline TagSet plus(self, name):
        cdef PyObject* found = find_item(self.longer, name) if type(name) is str else NULL
        cdef TagSet result = self.add(check_tag_name(name)) if found == NULL else <TagSet>found
        result = self if result is None else result
        result.last_used = tag_sets_made
        return result

    cdef TagSet add(self, str name):
        if name not in self.longer:
            if tag_sets_made >= next_sweep:
                forget_idle_tags()
            made = None if name in self.names else new_tag_set(self.names + (name,))
            self.longer.setdefault(name, made)
        return self.longer[name]

    cdef TagSet parked(self):
        """The same names, for the contents of a sleeping Buffer."""
        cdef TagSet twin = self.longer.get(None)
        if twin is None and self.names:
            twin = new_tag_set(self.names)
            twin.c.is_parked = True
            twin = self.longer.setdefault(None, twin)
        return self if twin is None else twin

    cdef Py_ssize_t forget_idle_sets(self) except -1:
        """Among the longer ones. Gives how many of those are left."""
        cdef Py_ssize_t left = 0, below
        cdef TagSet each
        for name in list(self.longer):
            if (each := self.longer[name]) is None:
                continue
            below = each.forget_idle_sets()
            # Beside the dict and this variable, an open scope may have it.
            if below or references(<PyObject*>each) > 2 or not each.is_idle():
                left += below + 1
            else:
                del self.longer[name]
                del each.c
        return left

    cdef bint is_idle(self) noexcept:
        return self.last_used + REMEMBERED < tag_sets_made and not core.is_referenced(self.c[0])


cdef u64 tag_sets_made = 0, next_sweep = 2 * REMEMBERED
cdef list closed_tags = []  # with no account left, and waiting for their readers


cdef int forget_idle_tags() except -1:
    """So that a name for each request does not pile up. A name with a limit is kept."""
    global next_sweep
    cdef TagName tag
    cdef bint collects = PyGC_Disable()  # no finalizer must make a tag meanwhile
    try:
        next_sweep = tag_sets_made + max(no_tags.forget_idle_sets() // 2, REMEMBERED // 4)
        if not core.process.tag_readers.load():
            while closed_tags:
                tag = closed_tags.pop()
                del tag.c
        for name in list(tags):
            tag = tags[name]
            if references(<PyObject*>tag) == 2 and tag.c.limit.load() == core.UNLIMITED:
                core.close_accounts(tag.c)
                spare_tag_ids.append(tag.c.id)
                closed_tags.append(tags.pop(name))
    finally:
        if collects:
            PyGC_Enable()
    return 0


cdef TagSet new_tag_set(tuple names):
    global tag_sets_made
    cdef TagSet made = TagSet.__new__(TagSet)
    made.names, made.longer, made.held = names, {}, []
    if names:
        made.c = new core.TagSet()
        made.last_used = tag_sets_made = tag_sets_made + 1
        made.c.id = <u32>tag_sets_made
        for name in names:
            made.held.append(tag_named(name))
            made.c.tags.push_back((<TagName>made.held[-1]).c)
        core.process.tags_in_use.store(True)
    return made


cdef TagSet no_tags = new_tag_set(())


@cython.final
cdef class OpenTags:
    """The scopes that are open in a context. It never changes, since contexts share it."""


cdef inline OpenTags open_tags():
    cdef PyObject* value = NULL
    read_variable(tags_variable, <PyObject*>None, &value)
    found = <OpenTags>value
    Py_DECREF(found)
    return found


cdef TagSet open_set():
    cdef OpenTags found = open_tags()
    return no_tags if found is None else found.set


cdef tuple open_scopes():
    cdef OpenTags found = open_tags()
    return () if found is None else found.scopes


cdef int set_open_scopes(tuple scopes) except -1:
    cdef OpenTags made = OpenTags.__new__(OpenTags)
    made.scopes, made.set = scopes, no_tags
    for scope in scopes:
        name = (<TagScope>scope).name
        made.set = made.set.parked() if name is None else made.set.plus(name)
    made.c = made.set.c
    tags_variable.set(made if scopes else None)
    dm_note_open_tags()
    hooks.share_tags(made.c)
    return 0


cdef class TagScope:
    """No Python runs as it opens or closes, so an interrupt cannot leave it half open."""

    cdef readonly str name

    def __init__(self, name):
        self.name = check_tag_name(name)

    def __repr__(self):
        return f"<Tag {self.name!r}>"

    def __enter__(self):
        set_open_scopes(open_scopes() + (self,))
        return self

    def __exit__(self, *exception):
        # Generators can leave scopes out of order.
        cdef tuple scopes = open_scopes()
        cdef Py_ssize_t at
        for at in range(len(scopes) - 1, -1, -1):
            if scopes[at] is self:
                set_open_scopes(scopes[:at] + scopes[at + 1:])
                return


def parking():
    """A scope in which blocks count only against the budgets that name their place."""
    return TagScope.__new__(TagScope)


def keep_tags_in(variable):
    """Once, before any tag is used."""
    global tags_variable
    cdef OpenTags sample = OpenTags.__new__(OpenTags)
    tags_variable = variable
    dm_read_interpreter(variable, <char*>&sample.c - <char*><PyObject*>sample)
