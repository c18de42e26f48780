// The debug option: fill patterns, guard bytes, the quarantine, and the faults that they reveal.
//
// This work takes time in proportion to a block's size, so it has a mutex of its own, which is
// taken before the pool's lock and never under it.
#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "pool/cache.hpp"

namespace dm {

constexpr u64 GUARD = 256;
constexpr u8 FILL_NEW = 0xCD, FILL_FREED = 0xDD, FILL_GUARD = 0xFD;
// Freed blocks stay out of use until about this many bytes have been freed after them.
constexpr u64 QUARANTINE = 64 * MiB;

class Debugger {
 public:
  std::mutex mutex;  // guards the fields below, and the bytes of guards and freed blocks

  void guard(const Block* b);

  // For a block whose use has ended, and which still holds a reference to its stack.
  void quarantine(Block* b, u64 room);
  void drain_quarantine(const Pool& pool);

  // Inspects a place's blocks, and hands over all faults found since the last call.
  std::vector<std::string> collect_faults(const Ledger& ledger);

 private:
  struct Watched {
    std::unordered_set<const Block*> guarded;
    std::deque<Block*> freed;  // the oldest first
    u64 freed_bytes = 0;
  };

  void drain(Watched& watched, u64 keep);
  static void let_go(Block* b);
  static void paint(const Block* b, u8 fill);
  void inspect(const Block* b, bool freed);

  // Restores the pattern, so that each fault is reported once.
  void expect(const Block* b, Range range, u8 fill, const char* what);

  // Printed at once, since the process may not live to ask.
  void report(const Block* b, const char* what, long long offset);

  std::unordered_map<const Pool*, Watched> pools_;
  std::vector<std::string> faults_;
};

extern Debugger& debugger;

}  // namespace dm
