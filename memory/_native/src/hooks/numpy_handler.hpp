// NumPy's PyDataMem_Handler, version 1 (NEP 49), on the hooks.
#pragma once

#include "hooks/hooks.hpp"

namespace dm {

struct NumpyHandler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};

extern NumpyHandler numpy_original, numpy_handler;
// Null while the hook is off.
extern std::atomic<Pool*> numpy_pool;
// Reads NumPy's own switch, with which it would ask for huge pages for arrays from 4 MiB.
extern bool (*numpy_huge_pages)();

// A handler can only return null, and NumPy then raises an error of its own. This adds the reason.
extern void (*explain_to_numpy)();

NumpyHandler* wrap_numpy_handler(const NumpyHandler* original);

}  // namespace dm
