// Samples the memory that is not in our pools, and keeps an estimate of what each line holds.
//
// About one allocation in each INTERVAL bytes is followed until its free, and stands for that many.
// One that is larger stands for itself. The calls come from inside any malloc, under any lock, so
// this takes no lock but its own, and waits for nobody.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "record/channel.hpp"

namespace dm {

// Storage is the larger part of Python's allocations, such as the items of a list or a dict.
// Blocks are those of our pools, which the channel's writer counts in full.
enum class HeapKind : u8 { Python, Native, Storage, Blocks, Imports };

class Sampler {
 public:
  static constexpr std::int64_t INTERVAL = 128 * KiB;
  // The bytes until the next sample. It starts at 0, and its users need not be in step.
  using Countdown = std::atomic<std::int64_t>;

  // While one lives, nothing that its thread allocates or frees is looked at.
  struct Unseen {
    Unseen();
    ~Unseen();
    const bool was_unseen;
  };

  // The table must stay mapped until `close`. All that was allocated before is forgotten.
  void open(HeapTable& table);
  void close();

  void allocated(HeapKind kind, Countdown& left, void* data, u64 nbytes) {
    std::int64_t now = left.load(std::memory_order_relaxed) - ((nbytes + 15) & ~u64{15});
    if (now <= 0 || nbytes >= u64(INTERVAL)) return sample(kind, left, data, nbytes);
    left.store(now, std::memory_order_relaxed);
  }

  // Before the memory is given back.
  void freeing(const void* data) {
    if (mark_of(data).load(std::memory_order_relaxed)) forget(data);
  }

  // For frames as `write_frames` gives them.
  u32 site_of_blocks(std::string_view frames);

  void after_fork_in_child();

 private:
  static constexpr u64 MARKS = MiB;

  struct Sample {
    u32 site;
    u64 weight;
  };

  // A fork leaves its parent's as it is, since another thread may have been changing it.
  struct State {
    std::mutex mutex;  // guards the fields below, and changes of the marks
    std::vector<HeapTable*> tables;
    std::unordered_map<const void*, Sample> samples;
    std::unordered_map<u64, u32> by_caller;
    std::map<std::string, u32> by_text;
    u32 text_bytes = 0;
  };

  // How many samples may be near this address, so that most frees need no lock.
  static std::atomic<u8>& mark_of(const void* data) {
    return marks_[(address_of(data) >> 8 ^ address_of(data) >> 28) % MARKS];
  }

  void sample(HeapKind kind, Countdown& left, void* data, u64 nbytes);
  void forget(const void* data);
  void remove(State& state, const void* data);
  static u32 site_of_caller(State& state, HeapKind kind);
  static u32 site_of_frames(State& state, HeapKind kind, std::string_view frames);

  alignas(64 * KiB) static std::atomic<u8> marks_[MARKS];
  std::atomic<State*> state_{new State};
  std::atomic<int> pid_{0};  // of the process that has opened it
};

extern Sampler& sampler;

}  // namespace dm
