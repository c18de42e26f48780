// Host pages that are committed, and that the system has not yet had to give. It still counts them
// as free.
#pragma once

#include <vector>

#include "os/numbers.hpp"

namespace dm {

// Of the pools on HostPages, and of these runs in reservations, which together must be all that the
// host places have committed there. Past 2 GiB it goes by a sample.
u64 unwritten_host_pages(std::vector<Range> runs);

}  // namespace dm
