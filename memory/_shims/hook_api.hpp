// What the allocator shims need from the core. They are built apart, so this is plain C.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct dm_hook_api {
  // False while the hook is off. Otherwise sets `*result`, to null on failure.
  bool (*allocate)(size_t nbytes, void** result);
  // False for a pointer that is not ours.
  bool (*release)(void* pointer);
  // Why this thread's last allocation failed.
  const char* (*failure)();
};

struct dm_tracker_api {
  // `inherited_tags` is asked on a thread that has none of its own.
  void (*note_allocation)(int device, uint64_t address, uint64_t nbytes, uint64_t stream,
                          const void* (*inherited_tags)());
  void (*note_free)(int device, uint64_t address);
  // Counts a failure. Gives what to add to torch's message, or null.
  const char* (*explain_refusal)(int device, uint64_t nbytes, uint64_t device_free,
                                 uint64_t stream);
  // Once torch has no more use for tags that were handed on.
  void (*release_tags)(void* tags);
};
