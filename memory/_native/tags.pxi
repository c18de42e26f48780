# Tags, their sets, and the scopes that open them in a `contextvars` context.

cdef extern from "Python.h":
    int read_variable "PyContextVar_Get"(object, PyObject* default, PyObject** value) except -1

cdef dict tags = {}  # name -> address of its core.Tag
cdef object tags_variable = None  # its value is an OpenTags, or None
cdef bint reads_contexts = False  # or else tags belong to the thread


cdef core.Tag* tag_named(str name) except NULL:
    cdef core.Tag* tag
    cdef string encoded
    if name not in tags:
        encoded = name.encode()
        tag = new core.Tag()
        tag.name, tag.id = encoded, len(tags)
        tags[name] = <u64>tag
    return <core.Tag*><u64>tags[name]


cdef str tag_name(const core.Tag* tag):
    return decode(tag.name)


cdef object limit_or_none(u64 limit):
    return None if limit == core.UNLIMITED else limit


def set_tag_limit(str name, limit):
    tag_named(name).limit.store(core.UNLIMITED if limit is None else limit)


@cython.final
@cython.no_gc
cdef class TagSet:
    """Distinct names, outermost first. There is one for each such list, and it is never freed."""

    cdef core.TagSet* c  # null for no names
    cdef tuple names
    cdef dict longer  # by the name that is added

    cdef inline TagSet plus(self, name):
        cdef PyObject* found = find_item(self.longer, name) if type(name) is str else NULL
        return self.add(check_tag_name(name)) if found == NULL else <TagSet>found

    cdef TagSet add(self, str name):
        if name not in self.longer:
            self.longer[name] = self if name in self.names else new_tag_set(self.names + (name,))
        return self.longer[name]


cdef u32 tag_sets_made = 0


cdef TagSet new_tag_set(tuple names):
    global tag_sets_made
    cdef TagSet made = TagSet.__new__(TagSet)
    made.names, made.longer = names, {}
    if names:
        made.c = new core.TagSet()
        made.c.id = tag_sets_made = tag_sets_made + 1
        for name in names:
            made.c.tags.push_back(tag_named(name))
        core.tags_in_use.store(True)
    return made


cdef TagSet no_tags = new_tag_set(())


@cython.final
cdef class OpenTags:
    """The scopes that are open in a context. It never changes, since contexts share it."""

    cdef const core.TagSet* c  # for interpreter.cpp
    cdef TagSet set
    cdef tuple scopes


cdef inline OpenTags open_tags():
    cdef PyObject* value = NULL
    read_variable(tags_variable, <PyObject*>None, &value)
    found = <OpenTags>value
    Py_DECREF(found)
    return found


cdef inline TagSet open_set():
    cdef OpenTags found = open_tags()
    return no_tags if found is None else found.set


cdef tuple open_scopes():
    cdef OpenTags found = open_tags()
    return () if found is None else found.scopes


cdef int set_open_scopes(tuple scopes) except -1:
    cdef OpenTags made = OpenTags.__new__(OpenTags)
    made.scopes, made.set = scopes, no_tags
    for scope in scopes:
        made.set = made.set.plus((<TagScope>scope).name)
    made.c = made.set.c
    tags_variable.set(made if scopes else None)
    if not reads_contexts:
        core.thread_tags = made.c
    core.share_tags(made.c)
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


def keep_tags_in(variable):
    """Once, before any tag is used."""
    global tags_variable, reads_contexts
    cdef OpenTags sample = OpenTags.__new__(OpenTags)
    tags_variable = variable
    reads_contexts = dm_read_interpreter(variable, <char*>&sample.c - <char*><PyObject*>sample)
