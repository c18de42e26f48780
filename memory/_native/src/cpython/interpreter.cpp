// Reads the calling thread's Python frames and context variables without the interpreter lock.
//
// torch allocates with that lock released, and taking it there can deadlock with a thread that
// holds it and waits for one of torch's mutexes. It is not needed: while a thread is inside a C
// call its own frames and context stand still, and keep alive all that they refer to. The price is
// CPython's private layout, so an unknown version gets interpreter_public.cpp instead.
#define Py_BUILD_CORE_MODULE
#include "cpython/interpreter.hpp"

#include <atomic>

#include "pool/process.hpp"
#include "record/caller.hpp"
#include "record/cells.hpp"

#if DM_KNOWN_PYTHON

#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif

namespace {

using dm::u32;
using dm::u64;

constexpr int MOST_FRAMES = 256;

PyThreadState* own_thread() {
  return Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
}

// Calls `visit(frame, code)`, innermost first.
template <typename Visit>
void for_each_frame(Visit&& visit) {
  PyThreadState* thread = own_thread();
  if (!thread) return;
#if PY_VERSION_HEX < 0x030D0000
  _PyInterpreterFrame* frame = thread->cframe->current_frame;
#else
  _PyInterpreterFrame* frame = thread->current_frame;
#endif
  for (int count = 0; frame && count < MOST_FRAMES; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
#if PY_VERSION_HEX < 0x030D0000
    visit(frame, frame->f_code);
#else
    visit(frame, _PyFrame_GetCode(frame));
#endif
    ++count;
  }
}

PyObject* first_argument(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX < 0x030E0000
  return frame->localsplus[0];
#else
  if (PyStackRef_IsNull(frame->localsplus[0])) return nullptr;
  return PyStackRef_AsPyObjectBorrow(frame->localsplus[0]);
#endif
}

void append_utf8(std::string& out, PyObject* text) {
  Py_ssize_t length = PyUnicode_GET_LENGTH(text);
  if (PyUnicode_IS_ASCII(text)) {
    out.append(static_cast<const char*>(PyUnicode_DATA(text)));
    length = 0;
  }
  for (Py_ssize_t i = 0; i < length; ++i) {
    Py_UCS4 c = PyUnicode_READ_CHAR(text, i);
    int more = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    out += char(more ? (0xFF80 >> more) | (c >> 6 * more) : c ? c : '?');
    while (more--) out += char(0x80 | ((c >> 6 * more) & 0x3F));
  }
  out += '\0';
}

// PyCode_Addr2Line locks the code object in some free-threaded builds, which takes a thread state.
// The table's format is in CPython's InternalDocs/code_objects.md.
int line_of(PyCodeObject* code, int instruction) {
  constexpr int ONE_LINE = 10, NO_COLUMNS = 13, NO_LINE = 15;
  auto* at = reinterpret_cast<const unsigned char*>(PyBytes_AS_STRING(code->co_linetable));
  const unsigned char* end = at + PyBytes_GET_SIZE(code->co_linetable);
  int line = code->co_firstlineno;
  while (at < end && instruction >= 0) {
    int form = *at >> 3 & 15;
    instruction -= (*at++ & 7) + 1;
    if (form == NO_LINE && instruction < 0) return -1;
    if (form >= ONE_LINE && form < NO_COLUMNS) line += form - ONE_LINE;
    if (form >= NO_COLUMNS && form < NO_LINE) {
      u32 step = 0;
      for (int shift = 0; at < end && shift < 32; shift += 6) {
        step |= u32(*at & 63) << shift;
        if (!(*at++ & 64)) break;
      }
      line += step & 1 ? -int(step >> 1) : int(step >> 1);
    }
    while (at < end && !(*at & 128)) ++at;
  }
  return line;
}

void write_frames(std::string& out) {
  for_each_frame([&](_PyInterpreterFrame* frame, PyCodeObject* code) {
    u64 start = out.size();
    append_utf8(out, code->co_filename);
    const dm::Cell* cell = dm::find_cell(out.c_str() + start);
    if (cell) out.replace(start, out.size() - start - 1, cell->name);
    int line = line_of(code, _PyInterpreterFrame_LASTI(frame));
    out.append(std::to_string(line)).push_back('\0');
    append_utf8(out, code->co_name);
    if (cell && u64(line - 1) < cell->lines.size())
      out.insert(out.size() - 1, ": " + cell->lines[line - 1]);
  });
}

// A frame is known by its code's address, which another code object may get later. So each address
// has a count of the code objects that have died there, which it shares with a few others.
std::atomic<u32> deaths[1 << 12];
std::atomic<bool> sees_deaths{true};

std::atomic<u32>& deaths_at(const void* code) {
  return deaths[dm::hash_bits(dm::address_of(code), 12)];
}

std::atomic<const void*> module_call_code{nullptr}, backward_code{nullptr};

void read_caller(dm::Caller& caller) {
  constexpr auto relaxed = std::memory_order_relaxed;
  const void *module_call = module_call_code.load(relaxed), *backward = backward_code.load(relaxed);
  for_each_frame([&](_PyInterpreterFrame* frame, PyCodeObject* code) {
    u64 spot = dm::address_of(code) + _PyInterpreterFrame_LASTI(frame);
    caller.hash = dm::mix(caller.hash, spot + (u64(deaths_at(code).load(relaxed)) << 44));
    caller.in_backward |= code == backward;
    if (PyObject* module = code == module_call ? first_argument(frame) : nullptr) {
      caller.module_count += caller.module_count < dm::Caller::MOST_MODULES;
      caller.modules[caller.module_count - 1] = module;
      caller.outermost_class = Py_TYPE(module)->tp_name;
    }
  });
  if (caller.hash && !sees_deaths.load(relaxed)) caller.hash = dm::mix(caller.hash, ++deaths[0]);
}

// A context is an immutable hash array mapped trie. These follow Python/hamt.c.
struct Context {
  PyObject head;
  void* previous;
  struct Trie {
    PyObject head;
    PyObject* root;
  }* variables;
};

struct ArrayNode {
  PyObject head;
  PyObject* children[32];
};

// A bitmap node, where a null key stands beside a child, or a collision node.
struct PairNode {
  PyVarObject head;
  u32 bitmap;
  struct {
    PyObject *key, *value;
  } pairs[32];
};

PyObject* find_in_trie(PyObject* node, PyObject* key, u32 hash) {
  for (; node; hash >>= 5) {
    const char kind = Py_TYPE(node)->tp_name[sizeof "hamt_" - 1];
    if (kind == 'a') {
      node = reinterpret_cast<ArrayNode*>(node)->children[hash % 32];
      continue;
    }
    auto* pairs = reinterpret_cast<PairNode*>(node)->pairs;
    if (kind == 'c') {
      for (Py_ssize_t i = 0; i < Py_SIZE(node) / 2; ++i)
        if (pairs[i].key == key) return pairs[i].value;
      return nullptr;
    }
    u32 bitmap = reinterpret_cast<PairNode*>(node)->bitmap, bit = u32{1} << hash % 32;
    if (!(bitmap & bit)) return nullptr;
    auto& pair = pairs[__builtin_popcount(bitmap & (bit - 1))];
    if (pair.key) return pair.key == key ? pair.value : nullptr;
    node = pair.value;
  }
  return nullptr;
}

PyObject* tags_variable;
u32 tags_hash;
Py_ssize_t tags_offset;

const dm::TagSet* open_tags() {
  PyThreadState* thread = own_thread();
  auto* context = reinterpret_cast<Context*>(thread ? thread->context : nullptr);
  PyObject* open = context ? find_in_trie(context->variables->root, tags_variable, tags_hash) : 0;
  if (!open || open == Py_None) return nullptr;
  return *reinterpret_cast<const dm::TagSet**>(reinterpret_cast<char*>(open) + tags_offset);
}

}  // namespace

void dm_read_interpreter(PyObject* variable, Py_ssize_t offset) {
  u64 hash = PyObject_Hash(variable);
  tags_hash = u32(hash) ^ u32(hash >> 32);
  if (tags_hash == ~u32{0}) --tags_hash;
  tags_variable = Py_NewRef(variable);
  tags_offset = offset;
  dm::process.open_tags = open_tags;
  dm::interpreter = {read_caller, write_frames, [] { return bool(PyGILState_Check()); }};
}

void dm_read_frames() {
  dm_watch_code_objects();
  dm::interpreter.read_caller = read_caller;
  dm::interpreter.write_frames = write_frames;
}

void dm_note_open_tags() {}

void dm_watch_code_objects() {
  static bool is_watching = false;
  if (std::exchange(is_watching, true)) return;
#if PY_VERSION_HEX >= 0x030C0000
  auto watch = [](PyCodeEvent event, PyCodeObject* code) {
    if (event == PY_CODE_EVENT_DESTROY) ++deaths_at(code);
    return 0;
  };
  if (PyCode_AddWatcher(watch) >= 0) return;
  PyErr_Clear();  // all eight are taken, so stacks go without their cache
  sees_deaths = false;
#else
  static destructor destroy_code = PyCode_Type.tp_dealloc;
  PyCode_Type.tp_dealloc = [](PyObject* code) {
    ++deaths_at(code);
    destroy_code(code);
  };
#endif
}

void dm_know_torch_code(PyObject* module_call, PyObject* backward) {
  module_call_code = module_call;
  backward_code = backward;
}
#endif
