// The way from a recorded process to its supervisor: two rings in shared memory, one of events and
// one of notes. Each has one writer and one reader, and no lock, so either may be killed.
#pragma once

#include "os/mutex.hpp"

namespace dm {

// An event as a journal has it.
struct Entry {
  u64 stamp;  // the time, shifted left by 8 bits, plus the action
  u64 address, size;
  u32 stack, tags, place, stream;

  u64 time() const { return stamp >> 8; }
  u8 action() const { return u8(stamp); }
};

// What all the channels of a job have in common.
struct ChannelHub {
  std::atomic<bool> is_open;
  std::atomic<u32> bell;  // a writer rings it when its ring fills up
  u64 start_ns;

  void ring() {
    ++bell;
    wake_all_processes(bell);
  }
};

// The live bytes of each place in the program that allocates, which outside our pools are
// estimates. The process keeps them current, and the supervisor reads them when it likes.
struct HeapTable {
  static constexpr u32 SITES = 4 * KiB, TEXT_BYTES = 512 * KiB;

  struct Site {
    std::atomic<u64> bytes;
    u32 start, length;  // in `text`: its kind and frames, as a JSON object
    bool is_of_blocks;
  };

  std::atomic<u32> count;
  Site sites[SITES];
  char text[TEXT_BYTES];

  // For a site that no other thread is changing.
  void add_alone(u32 site, u64 nbytes) {
    std::atomic<u64>& bytes = sites[site].bytes;
    bytes.store(bytes.load(std::memory_order_relaxed) + nbytes, std::memory_order_relaxed);
  }
};

struct Channel {
  static constexpr u64 EVENTS = 32 * KiB, NOTE_BYTES = 512 * KiB;

  // The counts only grow.
  alignas(64) std::atomic<u64> events_written;
  std::atomic<u64> notes_written, lost;
  alignas(64) std::atomic<u64> events_read;
  std::atomic<u64> notes_read;
  std::atomic<u32> reads;  // a writer that waits for room sleeps on it

  alignas(4 * KiB) Entry events[EVENTS];
  char notes[NOTE_BYTES];

  HeapTable heap;

  void reset() {
    events_written = notes_written = lost = events_read = notes_read = 0;
    heap.count = 0;
  }

  // For the reader: all that is new. The events are packed, and their notes are among `notes`.
  // Gives the number of events.
  u64 drain(std::string& packed, std::string& lines);
};

}  // namespace dm
