// The library as a module of its own, for a Python that starts in a job that is being recorded. It
// joins at once, and samples its objects, with no import that the program could notice.
#include <Python.h>

#include "cpython/interpreter.hpp"
#include "job/member.hpp"
#include "record/sampler.hpp"
#include "record/native_hooks.hpp"

namespace {

using dm::sampler;

dm::Sampler::Countdown left;

// Python passes a request above this size on to its raw allocator, which must not count it again.
constexpr size_t LARGEST_OBJECT = 512;

template <PyMemAllocatorDomain DOMAIN, typename Allocate>
void* seen(size_t nbytes, Allocate&& allocate) {
  if (DOMAIN == PYMEM_DOMAIN_RAW) return dm::seen_native(allocate(), nbytes);
  void* data;
  if (nbytes <= LARGEST_OBJECT) {
    sampler.allocated(dm::HeapKind::Python, left, data = allocate(), nbytes);
    return data;
  }
  {
    dm::Sampler::Unseen unseen;
    data = allocate();
  }
  sampler.allocated(dm::HeapKind::Storage, left, data, nbytes);
  return data;
}

// The context stays the original's, so a thread may read the fields while they are replaced.
template <PyMemAllocatorDomain DOMAIN>
void wrap_allocator() {
  static PyMemAllocatorEx original;
  PyMem_GetAllocator(DOMAIN, &original);
  PyMemAllocatorEx own{
      original.ctx,
      [](void* context, size_t nbytes) {
        return seen<DOMAIN>(nbytes, [&] { return original.malloc(context, nbytes); });
      },
      [](void* context, size_t count, size_t each) {
        return seen<DOMAIN>(count * each, [&] { return original.calloc(context, count, each); });
      },
      [](void* context, void* data, size_t nbytes) {
        sampler.freeing(data);
        return seen<DOMAIN>(nbytes, [&] { return original.realloc(context, data, nbytes); });
      },
      [](void* context, void* data) {
        sampler.freeing(data);
        original.free(context, data);
      },
  };
  PyMem_SetAllocator(DOMAIN, &own);
}

std::atomic<bool> is_scheduled{false};

int hook_libraries(void*) {
  is_scheduled = false;
  dm::hook_new_libraries(reinterpret_cast<void*>(PyMem_RawMalloc));
  return 0;
}

// Both events come before the library is loaded, and a pending call after it.
int audit(const char* event, PyObject* arguments, void*) {
  bool loads = (*event == 'c' && !std::strcmp(event, "ctypes.dlopen")) ||
               (*event == 'i' && !std::strcmp(event, "import") && PyTuple_GET_SIZE(arguments) > 1 &&
                PyTuple_GET_ITEM(arguments, 1) != Py_None);
  if (loads && !is_scheduled.exchange(true) && Py_AddPendingCall(hook_libraries, nullptr))
    is_scheduled = false;
  return 0;
}

PyObject* join(PyObject*, PyObject* arguments) try {
  dm::JobAddress address;
  if (!PyArg_ParseTuple(arguments, "IKIi", &address.pid, &address.started, &address.thread,
                        &address.descriptor))
    return nullptr;
  dm::membership.join(address, dm::process_name(dm::own_pid_in_proc()));
  Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
  Py_RETURN_NONE;
}

PyObject* sample(PyObject*, PyObject*) {
  dm_read_frames();
  wrap_allocator<PYMEM_DOMAIN_RAW>();
  wrap_allocator<PYMEM_DOMAIN_MEM>();
  wrap_allocator<PYMEM_DOMAIN_OBJ>();
  hook_libraries(nullptr);
  if (PySys_AddAuditHook(audit, nullptr)) PyErr_Clear();
  Py_RETURN_NONE;
}

PyObject* leave(PyObject*, PyObject*) {
  dm::membership.leave();
  Py_RETURN_NONE;
}

PyObject* say_goodbye(PyObject*, PyObject*) {
  dm::membership.say_goodbye("");
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"join", join, METH_VARARGS, nullptr},
    {"sample", sample, METH_NOARGS, nullptr},
    {"leave", leave, METH_NOARGS, nullptr},
    {"say_goodbye", say_goodbye, METH_NOARGS, nullptr},
    {},
};

PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "libcore", nullptr, 0, functions, slots, nullptr, nullptr, nullptr,
};

}  // namespace

// Each subinterpreter starts anew, and all this is for the process.
PyMODINIT_FUNC PyInit_libcore() {
  static std::atomic<bool> is_loaded{false};
  if (!is_loaded.exchange(true)) return PyModuleDef_Init(&definition);
  PyErr_SetString(PyExc_ImportError, "this process has joined already");
  return nullptr;
}
