// Redirects the calls that loaded libraries make to a function, by changing their tables.
#pragma once

#include <functional>
#include <vector>

#include "os/numbers.hpp"

namespace dm {

struct Redirection {
  const char* symbol;
  // A library is left alone unless its slot holds this. So none is touched that is still being
  // bound, or that another tool has hooked. With null, the slot may hold anything.
  void* original;
  void* replacement;
};

// `wanted` gives a library's redirections, or null. It is called once for each library, with a test
// of whether that holds an address. Where the system forbids the change, nothing happens.
using Holds = std::function<bool(const void*)>;
void redirect_in_new_libraries(
    const std::function<const std::vector<Redirection>*(const Holds&)>& wanted);

// Also where the page is read-only. Its protection stays as it is.
bool overwrite_pointer(u64 slot, void* value);

}  // namespace dm
