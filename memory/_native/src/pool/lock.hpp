// A place's lock. It guards its ledger, its pools and their blocks, unless a field says otherwise.
//
// While it is held there is no Python, system call, malloc, or loop over all blocks. Longer work
// goes in steps, and lets go between them. A function that needs it takes it as its first argument.
#pragma once

#include "pool/ledger.hpp"

// bench/ names a function here, to see for how long the lock is held.
#ifdef DM_LOCK_PROBE
void DM_LOCK_PROBE(bool held);
#endif

namespace dm {

class Lock {
 public:
  explicit Lock(Ledger& ledger) : ledger(ledger) { acquire(); }
  explicit inline Lock(const Pool& pool);
  explicit inline Lock(const Block* b);
  ~Lock() { release(); }
  Lock(const Lock&) = delete;

  Ledger& ledger;

  void let_others_in() {
    release(true);
    acquire();
  }

  void destroy_afterwards(Garbage* garbage) {
    garbage->next_garbage = std::exchange(ledger.garbage, garbage);
  }

 protected:
  void acquire() {
    DM_ASSERT(!locks_held);
    ledger.mutex.lock();
    note_held(true);
  }

  void release(bool for_others = false) {
    Garbage* garbage = ledger.garbage;
    if (garbage) ledger.garbage = nullptr;
    note_held(false);
    if (for_others)
      ledger.mutex.unlock_for_others();
    else
      ledger.mutex.unlock();
    while (garbage) std::exchange(garbage, garbage->next_garbage)->destroy();
  }

 private:
  static void note_held([[maybe_unused]] bool held) {
#ifdef DM_CHECKED
    locks_held += held ? 1 : -1;
#endif
#ifdef DM_LOCK_PROBE
    DM_LOCK_PROBE(held);
#endif
  }
};

// The lock, with spare nodes enough for any one step. False if the system has no memory for them.
class LockWithNodes : public Lock {
 public:
  template <typename Owner>
  explicit LockWithNodes(Owner&& owner) : Lock(owner) {
    if (!*this) add_nodes();
  }
  explicit operator bool() const { return ledger.nodes.spare() >= 8; }

 private:
  DM_SLOW_PATH void add_nodes() {
    release();
    void* memory = map_table(sizeof(NodeChunk));
    NodeChunk* chunk = memory ? new (memory) NodeChunk : nullptr;
    acquire();
    if (chunk) ledger.nodes.add(chunk);
  }
};

// Those of all places, for what must happen at one instant in all of them.
struct AllLocks {
  AllLocks() { lock(); }
  ~AllLocks() { unlock(); }

  static void lock();
  static void unlock();
};

inline void give_back_node(Lock& lock, Block* b) {
  if (NodeChunk* useless = lock.ledger.nodes.give_back(b)) lock.destroy_afterwards(useless);
}

inline void drop_spare_nodes(Lock& lock) {
  while (NodeChunk* chunk = lock.ledger.nodes.take_idle_chunk()) lock.destroy_afterwards(chunk);
}

// The last reference passes to the lock's garbage, and is dropped after it.
inline void drop_reference(Lock& lock, Stack* stack) {
  if (DM_OBSERVED(stack) && !stack->drop_unless_last()) lock.destroy_afterwards(stack);
}

inline void drop_references(Lock& lock, const Charge& charge) {
  drop_reference(lock, charge.stack);
  if (DM_OBSERVED(charge.tags)) --charge.tags->references;
}

}  // namespace dm
