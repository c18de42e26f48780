#include "os/range_set.hpp"

namespace dm {

RangeSet::Runs::const_iterator RangeSet::first_ending_above(u64 address) const {
  auto run = runs_.upper_bound(address);
  return run != runs_.begin() && std::prev(run)->second > address ? std::prev(run) : run;
}

void RangeSet::add(Range range) {
  if (!range.size()) return;
  auto run = first_ending_above(minus(range.from, 1));
  for (; run != runs_.end() && run->first <= range.to; run = runs_.erase(run)) {
    range = {std::min(range.from, run->first), std::max(range.to, run->second)};
    size_ -= run->second - run->first;
  }
  runs_.emplace_hint(run, range.from, range.to);
  size_ += range.size();
}

void RangeSet::remove(Range range) {
  if (!range.size()) return;
  for (auto run = first_ending_above(range.from); run != runs_.end() && run->first < range.to;) {
    Range whole{run->first, run->second};
    run = runs_.erase(run);
    size_ -= whole.size();
    for (Range rest : {whole.below(range), whole.above(range)}) {
      if (rest.size()) runs_.emplace_hint(run, rest.from, rest.to);
      size_ += rest.size();
    }
  }
}

std::vector<Range> RangeSet::within(Range range) const {
  std::vector<Range> found;
  if (!range.size()) return found;
  for (auto run = first_ending_above(range.from); run != runs_.end() && run->first < range.to;
       ++run)
    found.push_back({std::max(run->first, range.from), std::min(run->second, range.to)});
  return found;
}

std::vector<Range> RangeSet::gaps(Range range) const {
  std::vector<Range> found;
  for (Range run : within(range)) {
    if (range.from < run.from) found.push_back({range.from, run.from});
    range.from = run.to;
  }
  if (range.size()) found.push_back(range);
  return found;
}

u64 RangeSet::size_within(Range range) const {
  u64 size = 0;
  for (auto run = first_ending_above(range.from); run != runs_.end() && run->first < range.to;
       ++run)
    size += minus(std::min(run->second, range.to), std::max(run->first, range.from));
  return size;
}

u64 RangeSet::end_below(u64 address) const {
  auto run = runs_.lower_bound(address);
  return run == runs_.begin() ? 0 : std::prev(run)->second;
}

u64 RangeSet::start_from(u64 address) const {
  auto run = runs_.lower_bound(address);
  return run == runs_.end() ? 0 : run->first;
}

}  // namespace dm
