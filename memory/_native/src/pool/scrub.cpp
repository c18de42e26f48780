#include "pool/scrub.hpp"

namespace dm {

void scrub_with_edges(const Block* b) {
  Range free = b->range();
  {
    Lock lock(b);
    if (is(b->below, State::Cached)) free.from = b->below->address;
    if (is(b->above, State::Cached)) free.to = b->above->end();
  }
  Range whole = free.inner(SYSTEM_PAGE), touched = b->range().outer(SYSTEM_PAGE);
  Range pages{std::max(whole.from, touched.from), std::min(whole.to, touched.to)};
  if (pages.size()) b->pool->source->scrub(pages);
}

}  // namespace dm
