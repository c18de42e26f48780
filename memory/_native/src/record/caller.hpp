// What the recorder may ask about the calling thread's Python code. The functions are set once, at
// import, to those of interpreter.cpp. None of them needs the interpreter lock.
#pragma once

#include <string>

#include "os/numbers.hpp"

namespace dm {

struct Caller {
  static constexpr int MOST_MODULES = 32;

  u64 hash = 0;  // of its frames, and 0 if it has none. Equal hashes mean equal frames.
  bool in_backward = false;
  // The torch modules that are being called, innermost first. The outermost is always among them.
  int module_count = 0;
  const void* modules[MOST_MODULES];
  const char* outermost_class = "";
};

struct Interpreter {
  void (*read_caller)(Caller&) = [](Caller&) {};
  // Appends file, line and function for each frame, innermost first, each ended by NUL.
  void (*write_frames)(std::string&) = [](std::string&) {};
  bool (*holds_lock)() = [] { return false; };
};

extern Interpreter interpreter;

}  // namespace dm
