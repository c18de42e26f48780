// malloc, free and realloc on the pool of the cpu place, for torch and NumPy.
//
// Both libraries may free through us what their own allocator made, and the reverse never
// happens, so a hook stays registered for good and passes calls on while it is off.
#pragma once

#include "_shims/hook_api.hpp"
#include "pool/refusal.hpp"
#include "pool/resize.hpp"
#include "pool/zeros.hpp"

namespace dm {

extern __thread char hook_failure[4096];

// What differs between the callers.
struct HookOptions {
  u64 alignment;  // of a tiny block; others have 64
  bool huge_pages = false, zeroed = false;
  bool growing = false;  // worth some spare bytes to grow into
};

// A pool that has been hooked is never destroyed.
Pool* prepare_for_hooks(Pool* pool);

void* hook_allocate(Pool& pool, u64 nbytes, HookOptions options) noexcept;

// The block or slab of a pointer, or null if that is not ours. Our segments have whole KiB to
// themselves, so a foreign pointer finds no entry.
inline Block* find_hooked(const void* data) {
  auto* entry = hooked_blocks.find(address_of(data));
  return entry ? entry->load(std::memory_order_acquire) : nullptr;
}

bool hook_free(void* data) noexcept;

// The bytes that were asked for, of a pointer that is ours.
u64 hooked_size(Block* b, const void* data);

// For a pointer that is ours. Null leaves it as it was.
void* hook_reallocate(Pool& pool, void* data, u64 nbytes, HookOptions options) noexcept;

// Null while the hook is off.
extern std::atomic<Pool*> torch_pool;
// torch's own switch, with which it would ask for huge pages for tensors from 2 MiB.
extern std::atomic<bool> torch_huge_pages;

extern const dm_hook_api torch_api;

}  // namespace dm
