// malloc, free and realloc on the pool of the cpu place, for torch and NumPy.
//
// Both libraries may free through us what their own allocator made, and the reverse never
// happens, so a hook stays registered for good and passes calls on while it is off.
#pragma once

#include "_shims/hook_api.hpp"
#include "refusal.hpp"
#include "resize.hpp"
#include "zeros.hpp"

namespace dm {

inline thread_local char hook_failure[4096];

// What differs between the callers.
struct HookOptions {
  u64 alignment;  // of a tiny block; others have 64
  bool huge_pages = false, zeroed = false;
  bool growing = false;  // worth some spare bytes to grow into
};

// A pool that has been hooked is never destroyed.
inline Pool* prepare_for_hooks(Pool* pool) {
  if (!pool->hook_caches) pool->hook_caches = new HookCaches;
  return pool;
}

inline bool fits_a_slot(const Pool& pool, u64 nbytes, u64 alignment) {
  return nbytes <= LARGEST_SLOT && round_up(nbytes, alignment) <= LARGEST_SLOT &&
         !DM_OBSERVED(pool.guard);
}

inline u64 allocate_slot(Pool& pool, Request& r, u64 slot_size) {
  Slabs& slabs = pool.hook_caches.load()->slabs;
  {
    Lock lock;
    if (!admits(pool, r)) return 0;
    if (u64 address = slabs.take_slot(slot_size, r.charge)) return address;
  }
  bool observed = Slabs::is_observed(r.charge);
  r.size = Slab::size_for(slot_size, observed);
  r.size_class = SLABS;
  Block* b = take_block(pool, r, Reach::Source);
  if (!b) return 0;
  bool prepared = Slabs::prepare(b, slot_size, observed);
  Lock lock;
  nodes.before_change(b);
  if (!prepared || !admits(pool, r)) return Slabs::dissolve(b), 0;
  if (u64 address = slabs.take_slot(slot_size, r.charge)) return Slabs::dissolve(b), address;
  slabs.add(b);
  return slabs.take_slot(slot_size, r.charge);
}

inline Block* take_thread_cached(Pool& pool, const Request& r) {
  ThreadCache& cache = pool.hook_caches.load()->threads[thread_cache_index()];
  LockWithNodes lock;
  if (!lock || !admits(pool, r)) return nullptr;
  Block* b = cache.take(r.size);
  return b ? make_live(b, r.charge) : take_cached(pool, r);
}

inline u64 try_hook_allocate(Pool& pool, u64 nbytes, HookOptions options, Reach reach) {
  Request r(pool, nbytes);
  if (fits_a_slot(pool, nbytes, options.alignment)) {
    u64 address = allocate_slot(pool, r, round_up(nbytes, options.alignment));
    if (address && options.zeroed) std::memset(pointer(address), 0, nbytes);
    return address;
  }
  r.size = std::max(r.size, KiB);  // as the index needs
  if (options.growing && r.size_class == SMALL) r.size += round_down(r.size / 16, 64);
  r.huge_pages = options.huge_pages, r.wants_fresh = options.zeroed;
  Block* b =
      r.size_class == SMALL && !DM_OBSERVED(pool.guard) ? take_thread_cached(pool, r) : nullptr;
  if (!b && !(b = allocate(pool, r, reach))) return 0;
  auto* entry = hooked_blocks.find_or_add(user_address(b));
  if (!entry) return free_block(b), 0;
  entry->store(b, std::memory_order_release);
  if (options.zeroed) zero_block(b, r);
  return user_address(b);
}

// Null, with the reason left for the caller's error.
inline void* refuse_hooked(Pool& pool, u64 nbytes, const Block* old = nullptr) noexcept {
  try {
    const std::string& message = refuse(pool, nbytes, UNLIMITED, old, true).message;
    std::snprintf(hook_failure, sizeof hook_failure, "%s", message.c_str());
  } catch (const std::bad_alloc&) {
    std::snprintf(hook_failure, sizeof hook_failure, "cpu out of memory.");
  }
  return nullptr;
}

// Dropping the cache helps where the system refused, and not where a limit did.
DM_SLOW_PATH void* retry_hook_allocate(Pool& pool, u64 nbytes, HookOptions options) {
  if (is_admitted(pool, nbytes, nullptr)) {
    release_cached(pool, UNLIMITED);
    for (Reach reach : {Reach::Source, Reach::Gaps})
      if (u64 address = try_hook_allocate(pool, nbytes, options, reach)) return pointer(address);
  }
  return refuse_hooked(pool, nbytes);
}

DM_FAST_PATH void* hook_allocate(Pool& pool, u64 nbytes, HookOptions options) noexcept {
  u64 address = try_hook_allocate(pool, nbytes, options, Reach::Source);
  return address ? pointer(address) : retry_hook_allocate(pool, nbytes, options);
}

// The block or slab of a pointer, or null if that is not ours. Our segments have whole KiB to
// themselves, so a foreign pointer finds no entry.
inline Block* find_hooked(const void* data) {
  auto* entry = hooked_blocks.find(address_of(data));
  return entry ? entry->load(std::memory_order_acquire) : nullptr;
}

// Before the block is freed, since its address may then be another's.
inline void remove_from_index(Block* b) {
  hooked_blocks.find(user_address(b))->store(nullptr, std::memory_order_relaxed);
  forget_cleared(b);
}

DM_FAST_PATH bool hook_free(void* data) noexcept {
  Block* b = find_hooked(data);
  if (!b) return false;
  Pool& pool = *b->pool;
  HookCaches& caches = *pool.hook_caches;
  AfterFree after;
  if (b->state == State::Slab) {
    Lock lock;
    if (caches.slabs.free_slot(b, address_of(data))) after = AfterFree(pool);
  } else {
    remove_from_index(b);
    if (b->use.charge.nbytes > LARGEST_SMALL || DM_OBSERVED(pool.guard)) return free_block(b), true;
    scrub(b);
    ThreadCache& cache = caches.threads[thread_cache_index()];
    Lock lock;
    end_use(b);
    if (pool.closed || b->size_class != SMALL)
      return_to_cache(b);
    else
      cache.put(b);
    after = AfterFree(pool);
  }
  after.finish(pool);
  return true;
}

// The bytes that were asked for, of a pointer that is ours.
inline u64 hooked_size(Block* b, const void* data) {
  if (b->state != State::Slab) return b->use.charge.nbytes;
  Slab& slab = Slab::of(b);
  return slab.charge(slab.slot_at(address_of(data))).nbytes;
}

// For a pointer that is ours. Null leaves it as it was.
inline void* hook_reallocate(Pool& pool, void* data, u64 nbytes, HookOptions options) noexcept {
  Block* b = find_hooked(data);
  u64 old = hooked_size(b, data);
  bool has_node = b->state != State::Slab;
  if (has_node && b->pool == &pool) {
    Request r(pool, nbytes);
    r.size = std::max(r.size, KiB), r.huge_pages = options.huge_pages;
    remove_from_index(b);
    Block* resized = resize(b, r);
    if (resized) b = resized;
    hooked_blocks.find(user_address(b))->store(b, std::memory_order_release);
    if (resized) return pointer(user_address(b));
    if (!is_admitted(pool, nbytes, b)) return refuse_hooked(pool, nbytes, b);
  }
  if (has_node) make_pending(b);  // the limits weigh the new block in its place, not beside it
  options.growing = nbytes > old;
  void* moved = hook_allocate(pool, nbytes, options);
  if (moved) {
    copy_sparsely(pool, {address_of(data), address_of(data) + std::min(old, nbytes)},
                  address_of(moved));
    hook_free(data);
  } else if (has_node) {
    make_live_again(b);
  }
  return moved;
}

// Null while the hook is off.
inline std::atomic<Pool*> torch_pool{nullptr};
// torch's own switch, with which it would ask for huge pages for tensors from 2 MiB.
inline std::atomic<bool> torch_huge_pages{false};

inline const dm_hook_api torch_api = {
    [](size_t nbytes, void** result) {
      Pool* pool = torch_pool;
      if (pool) *result = hook_allocate(*pool, nbytes, {64, nbytes >= 2 * MiB && torch_huge_pages});
      return pool != nullptr;
    },
    hook_free,
    []() -> const char* { return hook_failure; },
};

}  // namespace dm
