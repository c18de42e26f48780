// Whether this Python's private layout has been tested. On any other, only its public interface is
// used. Build with -DDM_KNOWN_PYTHON=0 on Python 3.14 or later to try that.
#pragma once

#include <Python.h>

#ifndef DM_KNOWN_PYTHON
#define DM_KNOWN_PYTHON (PY_VERSION_HEX < 0x03100000)
#endif
