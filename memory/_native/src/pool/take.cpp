#include "pool/take.hpp"

namespace dm {

Block* take_any_gap(Pool& pool, Request& r) {
  for (SizeClass size_class : {LARGE, SMALL}) {
    Heap& heap = pool.heaps[size_class];
    for (u64 seen = 0;; seen += Bins::LOOK_AT) {
      LockWithNodes lock(pool);
      if (!lock || !admits(pool, r)) return nullptr;
      if (Block* b = find_cached(pool, size_class, r.size)) return hand_out(lock, b, r);
      bool more = heap.cached.rotate(r.size) | heap.unused.rotate(r.size);
      if (!more || seen > heap.cached.count() + heap.unused.count()) break;
    }
  }
  if (!pool.page_size || pool.has_host_pages()) return nullptr;
  // What is left of the other class's last page may make up the difference.
  r.size_class = r.size_class == LARGE ? SMALL : LARGE;
  r.is_tight = true;
  return grow_by_pages(pool, r);
}

}  // namespace dm
