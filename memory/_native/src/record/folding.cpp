#include "record/folding.hpp"

namespace dm {

bool Fold::begin_pass() {
  count_ = std::max(count_, std::exchange(event_, 0));
  next_moment_ = 0;
  switch (stage_) {
    case Stage::Start:
      stage_ = Stage::Finding;
      return true;
    case Stage::Finding:
      stage_ = Stage::Marking;
      choose_moments();
      return true;
    case Stage::Marking:
      if (++part_ < parts_) return true;
      if (u64 kept = blocks_events_ - left_out_; kept > most_ && windows_ > 1) {
        windows_ = std::max<u64>(windows_ / (kept > 4 * most_ ? 16 : 4), 1);
        choose_moments();
        return true;
      }
      stage_ = Stage::Writing;
      for (auto& [id, place] : places_) place.runs = {};
      return true;
    case Stage::Writing:
      break;
  }
  return false;
}

void Fold::feed(std::string_view packed) {
  Unpacker events(packed);
  for (const Entry* entry; (entry = events.next()); ++event_) {
    if (stage_ == Stage::Finding) {
      find_highs(*entry);
      continue;
    }
    if (event_ >= count_) return;  // the file has been changed between the passes
    bool is_moment = moments_[next_moment_] == event_;
    next_moment_ += is_moment;
    if (stage_ == Stage::Marking)
      mark(*entry, is_moment);
    else
      write(*entry, is_moment);
  }
}

Fold::Place& Fold::place_of(const Entry& entry) {
  if (!last_place_.second || last_place_.first != entry.place)
    last_place_ = {entry.place, &places_[entry.place]};
  return *last_place_.second;
}

void Fold::find_highs(const Entry& entry) {
  Action action = action_of(entry);
  blocks_events_ += action <= Action::FreeCompleted || action == Action::Label;
  refusals_ += action == Action::Refusal;
  if (action == Action::Step) steps_ += std::max<u64>(entry.size, 1);
  if (action > Action::SegmentUnmap || action == Action::FreeRequested) return;
  Place& place = place_of(entry);
  if (is_segment_event(entry)) {
    place.runs.apply(entry);
    if (std::int64_t now = place.runs.total; now > place.reserved.bytes)
      place.reserved = {now, event_};
  } else if (action == Action::Alloc) {
    u64 window = std::min(entry.time() / (end_ / MOST_WINDOWS + 1), MOST_WINDOWS - 1);
    place.allocated += entry.size;
    if (place.allocated > place.windows[window].bytes)
      place.windows[window] = {place.allocated, event_};
    peak = std::max<std::int64_t>(peak, place.allocated);
    most_live_ = std::max(most_live_, ++live_);
    ++births_[window];
  } else {
    place.allocated -= entry.size;
    live_ = minus(live_, 1);
  }
}

void Fold::choose_moments() {
  moments_ = {count_ - 1, UNLIMITED};
  u64 joined = MOST_WINDOWS / windows_;
  auto is_lower = [](const High& a, const High& b) { return a.bytes < b.bytes; };
  for (auto& [id, place] : places_) {
    if (place.reserved.bytes > 0) moments_.push_back(place.reserved.event);
    for (High* first = place.windows; first != std::end(place.windows); first += joined)
      if (High* high = std::max_element(first, first + joined, is_lower); high->bytes >= 0)
        moments_.push_back(high->event);
  }
  std::sort(moments_.begin(), moments_.end());
  moments_.erase(std::unique(moments_.begin(), moments_.end()), moments_.end());
  // Two moments are at most two windows apart.
  u64 young = std::min(most_live_, 2 * joined * *std::max_element(births_, std::end(births_)));
  parts_ = young / MOST_YOUNG + 1;
  part_ = left_out_ = 0;
  is_left_out_.assign(count_, false);
}

void Fold::leave_out(u64 event) {
  if (event == UNLIMITED) return;
  is_left_out_[event] = true;
  ++left_out_;
}

void Fold::mark(const Entry& entry, bool is_moment) {
  Action action = action_of(entry);
  bool is_ours = parts_ == 1 || hash_bits(entry.address, 32) % parts_ == part_;
  if (is_ours && action == Action::Alloc) {
    young_[entry.address] = {event_, UNLIMITED, UNLIMITED, entry.place};
  } else if (is_ours && action == Action::Label) {
    leave_out(std::exchange(young_[entry.address].label, event_));  // the last one wins
  } else if (is_ours && action <= Action::FreeCompleted) {
    auto found = young_.find(entry.address);
    if (found != young_.end() && action == Action::FreeRequested) {
      if (found->second.place == entry.place) found->second.request = event_;
    } else if (found != young_.end()) {
      if (const Young& block = found->second;
          block.birth != UNLIMITED && block.place == entry.place)
        for (u64 event : {block.birth, block.request, block.label, event_}) leave_out(event);
      young_.erase(found);
    }
  }
  if (is_moment) young_.clear();
}

void Fold::write(const Entry& entry, bool is_moment) {
  Action action = action_of(entry);
  if (is_segment_event(entry)) place_of(entry).runs.apply(entry);
  if (is_moment) write_runs(entry.time());
  if (action == Action::Step) {
    Entry steps = entry;  // its size says for how many it stands
    steps.size = unwritten_steps_ += std::max<u64>(entry.size, 1);
    u64 most = std::min(MOST_STEPS, most_ / 4 + 8);
    if (steps.size * most < steps_ && steps_written_ + steps.size < steps_) return;
    steps_written_ += std::exchange(unwritten_steps_, 0);
    output.add(steps);
  } else if (is_segment_event(entry) || is_left_out_[event_] ||
             (action == Action::Refusal && refusals_-- > MOST_REFUSALS) ||
             (action == Action::Cause && refusals_ >= MOST_REFUSALS)) {
    if (action < Action::Label) ++removed[entry.place];
  } else {
    output.add(entry);
  }
}

void Fold::write_runs(u64 time) {
  for (auto& each : places_) {
    u32 id = each.first;
    Place& place = each.second;
    auto write_missing = [&](const Runs& from, const Runs& in, Action action) {
      for (auto [start, end] : from.ends) {
        if (auto found = in.ends.find(start); found != in.ends.end() && found->second == end)
          continue;
        output.add({time << 8 | u8(action), start, end - start, 0, 0, id, 0});
        --removed[id];
      }
    };
    write_missing(place.kept_runs, place.runs, Action::SegmentFree);
    write_missing(place.runs, place.kept_runs, Action::SegmentAlloc);
    place.kept_runs = place.runs;
  }
}

}  // namespace dm
