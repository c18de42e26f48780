// The chore that notices when other processes drop shared blocks or die, and what a fork does to
// the shared files. It is due while this process has such a file open.
#pragma once

#include "shared/shared_pages.hpp"

namespace dm {

// One look at every file. Only the housekeeper may look `at_caches`.
void collect_shared(bool at_caches = false);

}  // namespace dm
