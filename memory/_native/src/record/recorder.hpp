// The pools' sink: it passes each event on to the rings of `record()` and the channels of
// `run --record`.
#pragma once

#include "record/census.hpp"
#include "record/channel_writer.hpp"
#include "record/native_hooks.hpp"

namespace dm {

// For what the census has found.
void emit_finding(Action action, Ledger& ledger, u64 address, u64 nbytes, Stack* label);

}  // namespace dm
