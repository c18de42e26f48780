// What the handles need to know of the process and the interpreter, and Python does not tell.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <cstring>

#include "os/file_text.hpp"

namespace dm {

// The instances of a type that gc.freeze() has hidden from gc.get_objects(), and perhaps others.
// `unfrozen` has all that gc.get_objects() gives.
inline PyObject* frozen_objects(PyObject* type, [[maybe_unused]] PyObject* unfrozen) {
  struct Search {
    PyTypeObject* type;
    PyObject* found;
  } search{reinterpret_cast<PyTypeObject*>(type), PyList_New(0)};
  auto visit = [](PyObject* object, void* argument) -> int {
    auto& [type, found] = *static_cast<Search*>(argument);
    if (PyObject_TypeCheck(object, type) && PyList_Append(found, object) < 0) Py_CLEAR(found);
    return found != nullptr;
  };
  if (!search.found) return nullptr;
#ifdef Py_GIL_DISABLED
  // Nothing reaches frozen objects here. Thawing them costs later collections time, and no more.
  PyObject* gc = PyImport_ImportModule("gc");
  PyObject* thawed = gc ? PyObject_CallMethod(gc, "unfreeze", nullptr) : nullptr;
  if (thawed)
    PyUnstable_GC_VisitObjects(visit, &search);
  else
    Py_CLEAR(search.found);
  Py_XDECREF(gc);
  Py_XDECREF(thawed);
#elif PY_VERSION_HEX >= 0x030E0000
  PyUnstable_GC_VisitObjects(visit, &search);
#else
  // They form a ring, linked through the two words before each. sys.modules is older than any
  // freeze, and the ring's head is followed by zeros where an object has its reference count.
  PyObject* first = PyImport_GetModuleDict();
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(unfrozen); ++i)
    if (PyList_GET_ITEM(unfrozen, i) == first) return search.found;
  PyObject* object = first;
  do {
    if (Py_REFCNT(object) && !visit(object, &search)) break;
    u64 next = reinterpret_cast<u64*>(object)[-2] & ~u64{3};
    object = static_cast<PyObject*>(pointer(next + 2 * sizeof(u64)));
  } while (object != first);
#endif
  return search.found;
}

// Whether this process began as a fork and has run no other program since. A kernel that does not
// tell, such as gVisor, gives no flags at all.
inline bool may_be_forked() {
  constexpr u64 FORKED_WITHOUT_EXEC = 0x40;
  FileText<256> stat("/proc/self/stat");
  const char* name_end = std::strrchr(stat.text, ')');
  unsigned flags = 0;
  if (name_end) std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return !flags || flags & FORKED_WITHOUT_EXEC;
}

inline bool is_runnable(unsigned long thread) {
  char path[64];
  std::snprintf(path, sizeof path, "/proc/self/task/%lu/stat", thread);
  FileText<> stat(path);
  const char* name_end = std::strrchr(stat.text, ')');
  return name_end && name_end[1] && name_end[2] == 'R';
}

// Keeps the interpreter lock, so that no other thread can start an operator, until those that were
// in one have stopped for it. One that runs for longer is past reading where its tensors lie.
inline void wait_for_running_operators() {
  PyThreadState* own = PyThreadState_Get();
  for (int naps = 0; naps < 250; ++naps) {
    PyThreadState* other = PyInterpreterState_ThreadHead(own->interp);
    while (other && (other == own || !is_runnable(other->native_thread_id)))
      other = PyThreadState_Next(other);
    if (!other) return;
    usleep(200);
  }
}

}  // namespace dm
