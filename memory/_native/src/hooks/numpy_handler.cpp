#include "hooks/numpy_handler.hpp"

namespace dm {

NumpyHandler numpy_original, numpy_handler;

std::atomic<Pool*> numpy_pool{nullptr};

bool (*numpy_huge_pages)() = nullptr;

// Arrays need no more alignment than malloc gives.
static HookOptions numpy_options(u64 nbytes, bool zeroed = false) {
  return {16, nbytes >= 4 * MiB && numpy_huge_pages(), zeroed};
}

void (*explain_to_numpy)() = nullptr;

static void* explained(void* data) {
  if (!data) explain_to_numpy();
  return data;
}

static void* numpy_malloc(void* context, size_t nbytes) {
  Pool* pool = numpy_pool;
  if (!pool) return numpy_original.malloc(context, nbytes);
  return explained(hook_allocate(*pool, std::max<u64>(nbytes, 1), numpy_options(nbytes)));
}

static void* numpy_calloc(void* context, size_t count, size_t each) {
  Pool* pool = numpy_pool;
  if (!pool) return numpy_original.calloc(context, count, each);
  size_t nbytes;
  if (__builtin_mul_overflow(count, each, &nbytes)) return nullptr;
  return explained(hook_allocate(*pool, std::max<u64>(nbytes, 1), numpy_options(nbytes, true)));
}

static void* numpy_realloc(void* context, void* data, size_t nbytes) {
  if (!data) return numpy_malloc(context, nbytes);
  Block* b = find_hooked(data);
  if (!b) return numpy_original.realloc(context, data, nbytes);
  if (Pool* pool = numpy_pool)
    return hook_reallocate(*pool, data, std::max<u64>(nbytes, 1), numpy_options(nbytes));
  void* moved = numpy_original.malloc(context, nbytes);
  if (!moved) return nullptr;
  std::memcpy(moved, data, std::min<u64>(hooked_size(b, data), nbytes));
  hook_free(data);
  return moved;
}

// NumPy's `size` can be wrong for empty arrays, so the block's own is used.
static void numpy_free(void* context, void* data, size_t size) {
  if (!hook_free(data)) numpy_original.free(context, data, size);
}

NumpyHandler* wrap_numpy_handler(const NumpyHandler* original) {
  if (original == &numpy_handler) return &numpy_handler;
  numpy_handler = numpy_original = *original;
  numpy_handler.malloc = numpy_malloc;
  numpy_handler.calloc = numpy_calloc;
  numpy_handler.realloc = numpy_realloc;
  numpy_handler.free = numpy_free;
  return &numpy_handler;
}

}  // namespace dm
