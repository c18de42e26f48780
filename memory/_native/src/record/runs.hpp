// The runs of committed pages on one place, as its segment events leave them.
#pragma once

#include <map>

#include "pool/events.hpp"
#include "record/channel.hpp"

namespace dm {

inline Action action_of(const Entry& entry) { return Action(entry.action()); }

inline bool is_segment_event(const Entry& entry) {
  return action_of(entry) >= Action::SegmentAlloc && action_of(entry) <= Action::SegmentUnmap;
}

struct Runs {
  // Freeing what was never committed changes nothing.
  void apply(const Entry& entry);

  std::map<u64, u64> ends;  // by their starts
  u64 total = 0;
};

}  // namespace dm
