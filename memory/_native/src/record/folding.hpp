// Folds the old events of one process into fewer, which are again a valid history.
//
// Time is cut into windows. A *moment* is the event at which a place holds the most in a window, or
// reserves the most of all, and the last event is one too. The blocks that are live at a moment are
// kept as they are, and the others are left out. So each peak stays exact with all its holders, as
// does whatever lives long or piles up. Segment events become the net change at each moment.
#pragma once

#include <unordered_map>
#include <vector>

#include "record/packing.hpp"
#include "record/runs.hpp"

namespace dm {

class Fold {
 public:
  // The windows cover the time up to `end`. They are made fewer until `most` events are left, or
  // one window.
  Fold(u64 end, u64 most) : end_(end), most_(most) {}

  // It reads the events several times. While this gives true, feed it all of them, in order.
  bool begin_pass();
  void feed(std::string_view packed);

  // What is kept. It comes in the last pass, and as that ends.
  Packer output;
  std::map<u32, std::int64_t> removed;  // events, by the id of their place
  u64 peak = 0;                         // on any one place

 private:
  static constexpr u64 MOST_WINDOWS = 256, MOST_YOUNG = 150'000;
  static constexpr u64 MOST_STEPS = 20'000, MOST_REFUSALS = 1000;

  struct High {
    std::int64_t bytes = -1;
    u64 event = 0;
  };

  struct Place {
    std::int64_t allocated = 0;
    High windows[MOST_WINDOWS], reserved;
    Runs runs, kept_runs;
  };

  // A block that was born since the last moment. An older one has only a label here.
  struct Young {
    u64 birth = UNLIMITED, request = UNLIMITED, label = UNLIMITED;
    u32 place = 0;
  };

  Place& place_of(const Entry& entry);
  void find_highs(const Entry& entry);
  void choose_moments();
  void mark(const Entry& entry, bool is_moment);
  void leave_out(u64 event);
  void write(const Entry& entry, bool is_moment);
  void write_runs(u64 time);

  enum class Stage { Start, Finding, Marking, Writing } stage_ = Stage::Start;
  const u64 end_, most_;
  u64 event_ = 0, count_ = 0;
  std::map<u32, Place> places_;
  std::pair<u32, Place*> last_place_{0, nullptr};

  u64 births_[MOST_WINDOWS] = {}, live_ = 0, most_live_ = 0, steps_ = 0, refusals_ = 0;
  u64 windows_ = MOST_WINDOWS;
  std::vector<u64> moments_;
  u64 next_moment_ = 0;

  // Addresses are divided into parts, with a pass for each, so that `young_` stays small.
  u64 parts_ = 1, part_ = 0;
  std::unordered_map<u64, Young> young_;
  std::vector<bool> is_left_out_;
  u64 blocks_events_ = 0, left_out_ = 0, steps_written_ = 0, unwritten_steps_ = 0;
};

}  // namespace dm
