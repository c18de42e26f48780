// A walk over all the blocks of a place, which checks them against each other and its ledger.
#pragma once

#include "pool/slabs.hpp"

namespace dm {

// Gives the first fault, or null. It is for tests, and holds the lock throughout.
const char* verify(Ledger& ledger);

}  // namespace dm
