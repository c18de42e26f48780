// What interpreter.cpp does, as far as an untested Python's public interface allows: tags still
// follow their tasks, and stacks are empty.
#include "cpython/interpreter.hpp"

#if !DM_KNOWN_PYTHON
#include "pool/process.hpp"
#include "record/caller.hpp"

namespace {

PyObject* tags_variable;
Py_ssize_t tags_offset;

// For when the thread does not have the interpreter lock, and so cannot ask its context.
struct NotedTags {
  void set(const dm::TagSet* next) {
    if (next) ++next->references;
    if (tags) --tags->references;
    tags = next;
  }
  ~NotedTags() { set(nullptr); }

  const dm::TagSet* tags = nullptr;
};

thread_local NotedTags noted;

bool holds_lock() { return PyThreadState_GetUnchecked(); }

const dm::TagSet* open_tags() {
  if (holds_lock() && dm::process.tags_in_use.load(std::memory_order_relaxed)) dm_note_open_tags();
  return noted.tags;
}

}  // namespace

void dm_read_interpreter(PyObject* variable, Py_ssize_t offset) {
  tags_variable = Py_NewRef(variable);
  tags_offset = offset;
  dm::process.open_tags = open_tags;
  dm::interpreter.holds_lock = holds_lock;
  PyContext_AddWatcher([](PyContextEvent, PyObject*) {
    dm_note_open_tags();
    return 0;
  });
}

void dm_note_open_tags() {
  PyObject* open = nullptr;
  PyContextVar_Get(tags_variable, Py_None, &open);
  char* field = open && open != Py_None ? reinterpret_cast<char*>(open) + tags_offset : nullptr;
  noted.set(field ? *reinterpret_cast<const dm::TagSet**>(field) : nullptr);
  Py_XDECREF(open);
}

void dm_read_frames() {}
void dm_watch_code_objects() {}
void dm_know_torch_code(PyObject*, PyObject*) {}
#endif
