// The rings of `record()`, which keep the newest events of all places.
#pragma once

#include "pool/events.hpp"

namespace dm {

// Guards the rings and the writing end of the channels. It is taken under a place's lock, and the
// same rules hold for it.
extern Mutex events_mutex;
using EventsLock = std::lock_guard<Mutex>;

// The newest `capacity` events. Its memory is touched only as it fills.
struct Ring {
  explicit Ring(u64 capacity) : events(capacity), capacity(capacity) {}

  // After `stop_ring`.
  ~Ring();

  void push(Lock& lock, const Event& event) {
    if (total >= capacity) {
      if (uncopied.from == total - capacity) copy_next();
      drop_references(lock, events[position].charge);
    }
    events[position] = event;
    add_references(event.charge);
    if (++position == capacity) position = 0;
    ++total;
  }

  // A capture copies events in steps, oldest first, and `push` helps it to stay ahead.
  bool copy_next() {
    if (!uncopied.size()) return false;
    *copies = events[uncopied.from++ % capacity];
    add_references(copies++->charge);
    return true;
  }

  MappedArray<Event> events;
  const u64 capacity;
  u64 position = 0, total = 0;
  Range uncopied;  // by their numbers
  Event* copies = nullptr;
  Ring* next = nullptr;
};

extern Ring* rings;

void start_ring(Ring* ring);
void remove_from_rings(EventsLock&, Ring* ring);
void stop_ring(Ring* ring);
u64 dropped_events(const Ring& ring);

}  // namespace dm
