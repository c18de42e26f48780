#include "record/runs.hpp"

namespace dm {

void Runs::apply(const Entry& entry) {
  Range range{entry.address, entry.address + entry.size};
  if (!range.size()) return;
  auto at = ends.upper_bound(range.from);
  if (at != ends.begin() && std::prev(at)->second > range.from) --at;
  while (at != ends.end() && at->first < range.to) {
    Range run{at->first, at->second};
    at = ends.erase(at);
    total -= run.size();
    for (Range rest : {run.below(range), run.above(range)}) {
      if (rest.size()) ends.emplace(rest.from, rest.to);
      total += rest.size();
    }
  }
  Action action = action_of(entry);
  if (action == Action::SegmentFree || action == Action::SegmentUnmap) return;
  total += range.size();
  at = ends.emplace(range.from, range.to).first;
  if (action == Action::SegmentAlloc) return;
  if (auto above = std::next(at); above != ends.end() && above->first == at->second) {
    at->second = above->second;
    ends.erase(above);
  }
  if (at != ends.begin() && std::prev(at)->second == at->first) {
    std::prev(at)->second = at->second;
    ends.erase(at);
  }
}

}  // namespace dm
