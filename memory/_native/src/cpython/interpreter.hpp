// The functions of interpreter.cpp that are called under the interpreter lock.
#pragma once

#include "cpython/python_version.hpp"

// Fills in dm::interpreter, or sets a Python error. The variable's values have a TagSet pointer at
// `offset`.
void dm_read_interpreter(PyObject* tags_variable, Py_ssize_t offset);
// The part of that which reads frames, for good. It does nothing on an untested Python.
void dm_read_frames();
// After that variable has been set.
void dm_note_open_tags();
// Before the first stack is read.
void dm_watch_code_objects();
// The code of a module's `__call__`, and that of autograd's `backward`. They must live for good.
void dm_know_torch_code(PyObject* module_call, PyObject* backward);
