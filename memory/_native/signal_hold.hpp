// Keeps Python's signal handlers from running for a while. All of it needs the interpreter lock.
//
// Blocking signals would not do: the kernel would pick another thread, whose C handler still has
// the main thread run the Python one. But CPython runs handlers and pending calls only on the
// thread whose id it has noted as the main one, so a hold takes that note away. The note is private
// to CPython. It is found by its effect, and on an unknown version nothing is held.
#pragma once

#include <dlfcn.h>

#include "python_version.hpp"

namespace dm {

class SignalHold {
 public:
  // False on any thread that runs no handlers. Otherwise `end` must follow.
  bool begin() {
    if (depth_ && !*main_thread_) return holder_ == PyThread_get_thread_ident() && ++depth_;
    if (!is_main_thread_ || !is_main_thread_() || !(main_thread_ || find_main_thread()))
      return false;
    holder_ = *main_thread_, *main_thread_ = 0, depth_ = 1;
    return true;
  }

  // The handlers that were put off run at the interpreter's next check.
  void end() {
    if (depth_ && --depth_) return;
    *main_thread_ = holder_;
#if PY_VERSION_HEX < 0x030D0000
    note_signal_(PyInterpreterState_Main());
#elif DM_KNOWN_PYTHON
    constexpr uintptr_t SIGNALS = 2, PENDING_CALLS = 4;
    __atomic_fetch_or(&PyThreadState_Get()->eval_breaker, SIGNALS | PENDING_CALLS,
                      __ATOMIC_SEQ_CST);
#endif
  }

  // Whether one `end` on this thread would let handlers run.
  bool is_outermost() const {
    return depth_ == 1 && !*main_thread_ && holder_ == PyThread_get_thread_ident();
  }

 private:
  template <typename T>
  static T* symbol(const char* name) {
    return reinterpret_cast<T*>(dlsym(RTLD_DEFAULT, name));
  }

  bool find_main_thread() {
    auto* runtime = symbol<unsigned long>("_PyRuntime");
    bool known = PY_VERSION_HEX < 0x030D0000 ? note_signal_ != nullptr : DM_KNOWN_PYTHON;
    for (int i = 0; runtime && known && !main_thread_ && i < 512; ++i) {
      if (runtime[i] != PyThread_get_thread_ident()) continue;
      runtime[i] = 0;
      if (!is_main_thread_()) main_thread_ = &runtime[i];
      runtime[i] = PyThread_get_thread_ident();
    }
    if (!main_thread_) is_main_thread_ = nullptr;
    return main_thread_;
  }

  int (*is_main_thread_)() = symbol<int()>("_PyOS_IsMainThread");
  void (*note_signal_)(PyInterpreterState*) =
      symbol<void(PyInterpreterState*)>("_PyEval_SignalReceived");
  // A fork fills the note in again, which ends a hold in the child.
  unsigned long *main_thread_ = nullptr, holder_ = 0;
  int depth_ = 0;
};

inline SignalHold signal_hold;

}  // namespace dm
