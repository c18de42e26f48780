#include "record/rings.hpp"

#include "os/fork.hpp"

namespace dm {

Mutex events_mutex;

Ring::~Ring() {
  for (u64 i = 0; i < std::min(total, capacity); ++i) destroy_references(events[i].charge);
}

Ring* rings = nullptr;

void start_ring(Ring* ring) {
  EventsLock held(events_mutex);
  ring->next = std::exchange(rings, ring);
  ++process.listeners;
}

void remove_from_rings(EventsLock&, Ring* ring) {
  Ring** link = &rings;
  while (*link && *link != ring) link = &(*link)->next;
  if (!*link) return;
  *link = ring->next;
  --process.listeners;
}

void stop_ring(Ring* ring) {
  EventsLock held(events_mutex);
  remove_from_rings(held, ring);
}

u64 dropped_events(const Ring& ring) {
  EventsLock held(events_mutex);
  return minus(ring.total, ring.capacity);
}

static ForkHandlers fork_handlers(
    ForkStage::Events, [] { events_mutex.lock(); }, [](bool) { events_mutex.unlock(); });

}  // namespace dm
