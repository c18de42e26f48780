// What the events of one process leave at their end: its segments, and the blocks in them.
#pragma once

#include <unordered_map>
#include <vector>

#include "record/packing.hpp"
#include "record/runs.hpp"

namespace dm {

class Remains {
 public:
  struct Piece {
    Entry birth;  // its place and its address; and in use, its size as it was asked for
    u64 size;
    bool starts_segment;
  };

  void feed(std::string_view packed);

  // By place and address, with the free ones. With more than `most` blocks in use, small neighbours
  // are joined to leave about that many, and take the owner of the first.
  std::vector<Piece> pieces(u64 most) const;

 private:
  struct Place {
    Runs runs;
    std::unordered_map<u64, Entry> live;
  };

  static void add_pieces(u32 id, const Place& place, u64 joined, std::vector<Piece>& pieces);

  std::map<u32, Place> places_;
};

}  // namespace dm
