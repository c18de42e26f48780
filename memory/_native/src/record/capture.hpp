// A copy of some places' blocks, and of the events that led to them, as of one instant.
//
// It is made in short steps, while other threads go on: see Nodes::start_reading and Ring::push.
#pragma once

#include <optional>
#include <tuple>

#include "record/rings.hpp"
#include "pool/slabs.hpp"

namespace dm {

struct BlockCopy {
  const Pool* pool;  // only to tell pools apart
  u64 address, size, guard, stream;
  Charge charge;  // empty unless the block is live or pending
  int ledger;
  bool starts_segment, small, pending;
};

class Capture final : NodeReader {
 public:
  // With `stop` the ring records nothing after that instant.
  Capture(const std::vector<Ledger*>& ledgers, Ring* ring, bool stop);
  ~Capture();

  // By segment, and in each by address.
  const BlockCopy& block(u64 i) const { return (*blocks_)[i]; }
  const Event& event(u64 i) const { return (*events_)[i]; }

  u64 block_count = 0, event_count = 0, dropped = 0;

 private:
  static constexpr u64 STEP = 64;

  bool begin_if_room(Ring* ring, bool stop);
  static void copy_events(Ring& ring);
  void copy_blocks(Ledger& ledger);
  void read(const Block* b) override;
  void add(const Block* b, Range range, const Charge& charge);
  void order_blocks();

  const std::vector<Ledger*> ledgers_;
  std::optional<MappedArray<BlockCopy>> blocks_;
  std::optional<MappedArray<Event>> events_;
  u64 room_ = 0;
  std::atomic<u64> copied_{0};  // the threads of several places may add blocks at once
};

}  // namespace dm
