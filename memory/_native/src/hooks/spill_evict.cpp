// Moving live blocks from RAM to files, when what cannot spill needs their room.
//
// Another thread's write during a move would be lost, so it is done only while the process is
// still.
#include "hooks/spill.hpp"
#include "os/stillness.hpp"

namespace dm {

// The oldest come first, since they have shown that they last.
u64 Spill::evict(u64 wanted) {
  if (seconds_now() < next_eviction_) return 0;
  std::lock_guard<std::mutex> held(mutex_);
  std::map<u64, Large*> in_ram;
  for (auto& [address, each] : blocks_)
    if (each.pages.size() > each.on_file.size()) in_ram[each.serial] = &each;
  if (in_ram.empty()) return 0;
  Stillness stillness;
  u64 done = 0;
  for (auto at = in_ram.begin(); at != in_ram.end() && done < wanted; ++at) {
    Large& large = *at->second;
    Range rest = large.pages.below(large.on_file);
    u64 size = std::min(rest.size(), round_up(wanted - done, GRANULE));
    Range part{rest.to - size, rest.to};
    if (mappings_ >= MOST_FILES || !stillness.holds()) break;
    u64 copy = map_file(folder_, size, part.from, true);
    if (!copy) break;
    split_huge_pages(part);
    if (!stillness.holds() || !move_mapping({copy, copy + size}, part.from)) {
      unmap({copy, copy + size});
      break;
    }
    set_on_file(large, part.from, large.files + 1);
    done += size;
  }
  if (done < wanted) next_eviction_ = seconds_now() + 1;  // looking is slow
  return done;
}

bool Spill::make_room(u64 nbytes, Outlook outlook) {
  if (!is_on_ || has_room(nbytes, outlook)) return false;
  Gate::Room job = room(false);
  u64 over = minus(needed(job) + job.shared_with_forks + nbytes, ceiling_for(outlook, job.limit));
  u64 done = evict(over + job.limit / 32);  // so that the next request need not
  if (done) process.gate.load()->note_spill(EVICTED, done);
  return done;
}

}  // namespace dm
