#include "hooks/hooks.hpp"

#include "hooks/spill.hpp"

namespace dm {

__thread char hook_failure[4096];

Pool* prepare_for_hooks(Pool* pool) {
  if (pool->hook_caches) return pool;
  auto caches = std::make_unique<HookCaches>();
  caches->spilled = open_pool(*pool->ledger, nullptr, false, pool->label, pool->alignment, false);
  caches->spilled->borrows = true;
  pool->hook_caches = caches.release();
  return pool;
}

static bool fits_a_slot(const Pool& pool, u64 nbytes, u64 alignment) {
  return nbytes <= LARGEST_SLOT && round_up(nbytes, alignment) <= LARGEST_SLOT &&
         !DM_OBSERVED(pool.guard);
}

static u64 allocate_slot(Pool& pool, Request& r, u64 slot_size) {
  Slabs& slabs = pool.hook_caches.load()->slabs;
  {
    Lock lock(pool);
    if (!admits(pool, r)) return 0;
    if (u64 address = slabs.take_slot(lock, slot_size, r.charge)) return address;
  }
  bool observed = Slabs::is_observed(r.charge);
  r.size = Slab::size_for(slot_size, observed);
  r.size_class = SLABS;
  Block* b = take_block(pool, r, Reach::Source);
  if (!b) return 0;
  bool prepared = Slabs::prepare(b, slot_size, observed);
  Lock lock(pool);
  before_change(lock, b);
  if (!prepared || !admits(pool, r)) {
    Slabs::dissolve(lock, b);
    return 0;
  }
  if (u64 address = slabs.take_slot(lock, slot_size, r.charge)) {
    Slabs::dissolve(lock, b);
    return address;
  }
  slabs.add(lock, b);
  return slabs.take_slot(lock, slot_size, r.charge);
}

static Block* take_thread_cached(Pool& pool, const Request& r) {
  ThreadCache& cache = pool.hook_caches.load()->threads[thread_cache_index()];
  LockWithNodes lock(pool);
  if (!lock || !admits(pool, r)) return nullptr;
  Block* b = cache.take(lock, r.size);
  return b ? make_live(lock, b, r.charge) : take_cached(lock, pool, r);
}

static u64 try_hook_allocate(Pool& pool, u64 nbytes, HookOptions options, Reach reach) {
  Request r(pool, nbytes);
  if (fits_a_slot(pool, nbytes, options.alignment)) {
    u64 address = allocate_slot(pool, r, round_up(nbytes, options.alignment));
    if (address && options.zeroed) std::memset(pointer(address), 0, nbytes);
    return address;
  }
  r.size = std::max(r.size, KiB);  // as the index needs
  if (options.growing && r.size_class == SMALL) r.size += round_down(r.size / 16, 64);
  r.huge_pages = options.huge_pages;
  r.wants_fresh = options.zeroed;
  Block* b =
      r.size_class == SMALL && !DM_OBSERVED(pool.guard) ? take_thread_cached(pool, r) : nullptr;
  if (!b && !(b = allocate(pool, r, reach))) return 0;
  auto* entry = hooked_blocks.find_or_add(user_address(b));
  if (!entry) {
    free_block(b);
    return 0;
  }
  entry->store(b, std::memory_order_release);
  if (options.zeroed) zero_block(b, r);
  return user_address(b);
}

// Null, with the reason left for the caller's error.
static void* refuse_hooked(Pool& pool, u64 nbytes, const Block* old = nullptr,
                           const std::string& more = {}) noexcept {
  try {
    std::string& message = refuse(pool, nbytes, UNLIMITED, old, Refused::HookedCall).message;
    if (!more.empty()) message += "\n" + more;
    std::snprintf(hook_failure, sizeof hook_failure, "%s", message.c_str());
  } catch (const std::bad_alloc&) {
    std::snprintf(hook_failure, sizeof hook_failure, "cpu out of memory.");
  }
  return nullptr;
}

// Dropping the cache helps where the system refused, and not where a limit did.
DM_SLOW_PATH static u64 retry_hook_allocate(Pool& pool, u64 nbytes, HookOptions options) {
  if (!is_admitted(pool, nbytes, nullptr)) return 0;
  release_cached(pool, UNLIMITED);
  for (Reach reach : {Reach::Source, Reach::Gaps})
    if (u64 address = try_hook_allocate(pool, nbytes, options, reach)) return address;
  return 0;
}

// Whichever of RAM and the disk is not wanted is still better than a refusal.
DM_SLOW_PATH static void* allocate_or_spill(Pool& pool, u64 nbytes, HookOptions options) try {
  Placement placement = spill.place(nbytes);
  u64 address = 0;
  std::string why;
  if (placement.in_ram == nbytes) {
    address = try_hook_allocate(pool, nbytes, options, Reach::Source);
    placement.in_ram = 0;
    // Another thread or process may have been given the same room meanwhile.
    if (address && placement.site && !spill.has_room(0, Outlook::Brief))
      hook_free(pointer(std::exchange(address, 0)));
  }
  if (!address) {
    if (u64 spilled = spill.allocate(pool, nbytes, placement, why)) return pointer(spilled);
    address = retry_hook_allocate(pool, nbytes, options);
  }
  if (!address) return refuse_hooked(pool, nbytes, nullptr, why);
  spill.follow(address, nbytes, placement);
  return pointer(address);
} catch (const std::bad_alloc&) {
  return refuse_hooked(pool, nbytes);
}

// A small block cannot spill, but large ones may make way for it.
DM_SLOW_PATH static u64 retry_small(Pool& pool, u64 nbytes, HookOptions options) try {
  u64 address = retry_hook_allocate(pool, nbytes, options);
  if (address || nbytes >= LEAST_SPILLED || !is_admitted(pool, nbytes, nullptr)) return address;
  return spill.make_room(2 * GRANULE, Outlook::Brief) ? retry_hook_allocate(pool, nbytes, options)
                                                      : 0;
} catch (const std::bad_alloc&) {
  return 0;
}

DM_FAST_PATH void* hook_allocate(Pool& pool, u64 nbytes, HookOptions options) noexcept {
  if (spill.may_spill(nbytes)) return allocate_or_spill(pool, nbytes, options);
  u64 address = try_hook_allocate(pool, nbytes, options, Reach::Source);
  if (!address) address = retry_small(pool, nbytes, options);
  return address ? pointer(address) : refuse_hooked(pool, nbytes);
}

// Before the block is freed, since its address may then be another's.
static void remove_from_index(Block* b) {
  hooked_blocks.find(user_address(b))->store(nullptr, std::memory_order_relaxed);
  forget_cleared(b);
}

DM_FAST_PATH bool hook_free(void* data) noexcept {
  Block* b = find_hooked(data);
  if (!b) return false;
  if (spill.may_follow(b) && spill.release(b)) return true;
  Pool& pool = *b->pool;
  HookCaches& caches = *pool.hook_caches;
  AfterFree after;
  if (b->state == State::Slab) {
    Lock lock(pool);
    if (caches.slabs.free_slot(lock, b, address_of(data))) after = AfterFree(pool);
  } else {
    remove_from_index(b);
    if (b->use.charge.nbytes > LARGEST_SMALL || DM_OBSERVED(pool.guard) || outlived_a_fork(b)) {
      free_block(b);
      return true;
    }
    scrub(b);
    ThreadCache& cache = caches.threads[thread_cache_index()];
    Lock lock(pool);
    end_use(lock, b);
    if (pool.closed || b->size_class != SMALL)
      return_to_cache(lock, b);
    else
      cache.put(lock, b);
    after = AfterFree(pool);
  }
  after.finish(pool);
  return true;
}

u64 hooked_size(Block* b, const void* data) {
  if (b->state != State::Slab) return b->use.charge.nbytes;
  Slab& slab = Slab::of(b);
  return slab.charge(slab.slot_at(address_of(data))).nbytes;
}

// A block grows in the pool only if it would get that RAM were it new.
static bool may_resize_in_pool(Pool& pool, Block* b, u64 nbytes) noexcept try {
  if (b->state == State::Slab || b->pool != &pool) return false;
  u64 growth = minus(nbytes, b->use.charge.nbytes);
  return !growth || !spill.may_spill(nbytes) || spill.has_room(growth, Outlook::Lasting);
} catch (const std::bad_alloc&) {
  return false;
}

// The target has only zeros. Leaving those alone spares its file the writes.
static void copy_to_spilled(Range from, u64 to) {
  for_each_part_with_data(from, [&](Range part) {
    std::memcpy(pointer(part.from - from.from + to), pointer(part.from), part.size());
    return true;
  });
}

void* hook_reallocate(Pool& pool, void* data, u64 nbytes, HookOptions options) noexcept {
  Block* b = find_hooked(data);
  u64 old = hooked_size(b, data);
  bool has_node = b->state != State::Slab;
  if (may_resize_in_pool(pool, b, nbytes) &&
      (!spill.may_follow(b) || spill.forget(user_address(b)))) {
    Request r(pool, nbytes);
    r.size = std::max(r.size, KiB);
    r.huge_pages = options.huge_pages;
    remove_from_index(b);
    Block* resized = resize(b, r);
    if (resized) b = resized;
    hooked_blocks.find(user_address(b))->store(b, std::memory_order_release);
    if (u64 now = b->use.charge.nbytes; spill.may_spill(now))
      spill.follow(user_address(b), now, {});
    if (resized) return pointer(user_address(b));
    if (!is_admitted(pool, nbytes, b)) return refuse_hooked(pool, nbytes, b);
  }
  if (has_node) make_pending(b);  // the limits weigh the new block in its place, not beside it
  options.growing = nbytes > old;
  void* moved = hook_allocate(pool, nbytes, options);
  if (moved) {
    Range bytes{address_of(data), address_of(data) + std::min(old, nbytes)};
    if (find_hooked(moved)->pool == &pool)
      copy_sparsely(pool, bytes, address_of(moved));
    else
      copy_to_spilled(bytes, address_of(moved));
    hook_free(data);
  } else if (has_node) {
    make_live_again(b);
  }
  return moved;
}

std::atomic<Pool*> torch_pool{nullptr};

std::atomic<bool> torch_huge_pages{false};

const dm_hook_api torch_api = {
    [](size_t nbytes, void** result) {
      Pool* pool = torch_pool;
      if (pool) *result = hook_allocate(*pool, nbytes, {64, nbytes >= 2 * MiB && torch_huge_pages});
      return pool != nullptr;
    },
    hook_free,
    []() -> const char* { return hook_failure; },
};

}  // namespace dm
