// The text of an out-of-memory error. It is written here because the hooks run no Python.
#pragma once

#include "pool/cache.hpp"

namespace dm {

std::string largest_tags(Ledger& ledger);

constexpr u64 LARGEST_TORCH_PADDING = 20 * MiB;  // of a segment, beyond its request

constexpr const char* COLLECTION_HINT =
    " If tensors or arrays are caught in reference cycles, gc.collect() may help.";

constexpr const char* TRACEBACK_HINT =
    " A notebook holds on to the variables of the calls in its last error. To free them, run a "
    "cell "
    "with another error, such as 1/0. %reset out frees the results of earlier cells.";

struct Refusal {
  std::string place, cause, tag, message;
  u64 requested = 0, allocated = 0, limit = UNLIMITED;  // the one that refused, or else the place's
};

// The calling thread's latest. It has no place until there has been one.
Refusal& last_refusal();

enum class Refused {
  OwnCall,
  HookedCall,  // of torch or NumPy
  NotYet,      // reclaimers may still avert it, so it is neither counted nor recorded
};

// Counts and records a failure, and explains it. `device_free` is UNLIMITED when unknown, and
// `old` is a block that the request would have replaced.
Refusal& refuse(Pool& pool, u64 nbytes, u64 device_free, const Block* old = nullptr,
                Refused what = Refused::OwnCall);

}  // namespace dm
