// Guesses whether a new block is a temporary, from what became of earlier ones from the same site.
//
// A *site* is a stack, and a size to within a factor of two. One that has freed a block is taken to
// be about to replace it. One that only allocates is building something that lasts.
#pragma once

#include <unordered_map>

#include "os/numbers.hpp"

namespace dm {

enum class Outlook {
  Lasting,
  Uncertain,  // one of a site's first blocks, or one that is freed only after much else
  Brief,
};

// Its user has a lock around it.
class Lifetimes {
 public:
  struct Birth {
    u64 site = 0;                 // 0: it is not followed
    u64 in_site = 0, in_all = 0;  // how many blocks came before it
    bool borrows = false;         // it has RAM that a lasting block would not have got
  };

  static u64 site_of(u64 stack_hash, u64 nbytes) {
    return mix(stack_hash, __builtin_clzll(nbytes)) | 1;
  }

  Outlook expect(u64 site) const;
  Birth note_birth(u64 site, bool borrows);
  void note_death(const Birth& birth);

 private:
  struct Site {
    u64 made = 0;
    u64 credit = 0;  // its frees that no block has replaced yet
    // A wrong guess keeps RAM for good. So no more of its blocks may borrow at once than it has
    // been seen to make within the life of one.
    u64 span = 0, borrowing = 0;
    bool is_brief = false;
  };

  std::unordered_map<u64, Site> sites_;
  u64 made_ = 0;
};

}  // namespace dm
