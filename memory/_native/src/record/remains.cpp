#include "record/remains.hpp"

namespace dm {

void Remains::feed(std::string_view packed) {
  Unpacker events(packed);
  while (const Entry* entry = events.next()) {
    Action action = action_of(*entry);
    if (is_segment_event(*entry))
      places_[entry->place].runs.apply(*entry);
    else if (action == Action::Alloc && entry->size)
      places_[entry->place].live[entry->address] = *entry;
    else if (action == Action::Free || action == Action::FreeCompleted)
      places_[entry->place].live.erase(entry->address);
  }
}

std::vector<Remains::Piece> Remains::pieces(u64 most) const {
  std::vector<Piece> all;
  for (u64 joined = 0;; joined = std::max(4 * KiB, 4 * joined)) {
    all.clear();
    for (auto& [id, place] : places_) add_pieces(id, place, joined, all);
    if (all.size() <= 2 * most || joined > GiB) return all;
  }
}

void Remains::add_pieces(u32 id, const Place& place, u64 joined, std::vector<Piece>& pieces) {
  std::vector<const Entry*> blocks;
  for (auto& [address, entry] : place.live) blocks.push_back(&entry);
  std::sort(blocks.begin(), blocks.end(), [](auto* a, auto* b) { return a->address < b->address; });
  auto next = blocks.begin();
  for (auto [start, end] : place.runs.ends) {
    u64 at = start, first = pieces.size();
    auto add_free = [&](u64 to) {
      if (to > at) pieces.push_back({{0, at, 0, 0, 0, id, 0}, to - at, false});
    };
    for (; next != blocks.end() && (*next)->address < end; ++next) {
      const Entry& block = **next;
      if (block.address < at) continue;
      u64 to = std::min(block.address + round_up(block.size, 64), end);
      if (next + 1 != blocks.end()) to = std::min(to, next[1]->address);
      if (Piece* last = pieces.size() > first ? &pieces.back() : nullptr;
          last && to - last->birth.address <= joined) {
        last->size = to - last->birth.address;
        last->birth.size += block.size;
      } else {
        add_free(block.address);
        pieces.push_back({block, to - block.address, false});
      }
      at = to;
    }
    add_free(end);
    pieces[first].starts_segment = true;
  }
}

}  // namespace dm
