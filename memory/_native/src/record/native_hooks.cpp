#include "record/native_hooks.hpp"

#include <malloc.h>
#include <sys/auxv.h>
#include <sys/wait.h>

#include "os/interpose.hpp"
#include "record/channel_writer.hpp"
#include "record/sampler.hpp"

namespace dm {

void* seen_native(void* data, u64 nbytes) {
  static thread_local Sampler::Countdown left;
  sampler.allocated(HeapKind::Native, left, data, nbytes);
  return data;
}

static void* own_malloc(size_t nbytes) { return seen_native(malloc(nbytes), nbytes); }
static void* own_calloc(size_t count, size_t each) {
  return seen_native(calloc(count, each), count * each);
}

static void* own_realloc(void* data, size_t nbytes) {
  sampler.freeing(data);
  return seen_native(realloc(data, nbytes), nbytes);
}

static void* own_aligned_alloc(size_t alignment, size_t nbytes) {
  return seen_native(aligned_alloc(alignment, nbytes), nbytes);
}

static int own_posix_memalign(void** data, size_t alignment, size_t nbytes) {
  int error = posix_memalign(data, alignment, nbytes);
  if (!error) seen_native(*data, nbytes);
  return error;
}

static void own_free(void* data) {
  sampler.freeing(data);
  free(data);
}

static pid_t own_waitpid(pid_t wanted, int* status, int options) {
  pid_t pid = waitpid(wanted, status, options);
  if (pid > 0 && status && WIFSIGNALED(*status)) channels.note_death(pid, WTERMSIG(*status));
  return pid;
}

template <typename Function>
static void* code(Function* function) {
  return reinterpret_cast<void*>(function);
}

void hook_new_libraries(const void* interpreter) {
  using List = std::vector<Redirection>;
  static const List& allocations = *new List{
      {"malloc", code(malloc), code(own_malloc)},
      {"calloc", code(calloc), code(own_calloc)},
      {"realloc", code(realloc), code(own_realloc)},
      {"aligned_alloc", code(aligned_alloc), code(own_aligned_alloc)},
      {"posix_memalign", code(posix_memalign), code(own_posix_memalign)},
      {"free", code(free), code(own_free)},
  };
  static const List& waits = *new List{{"waitpid", nullptr, code(own_waitpid)}};
  int error = errno;
  redirect_in_new_libraries([&](const Holds& holds) -> const List* {
    if (holds(code(own_malloc)) || holds(pointer(getauxval(AT_BASE)))) return nullptr;
    return holds(interpreter) ? &waits : &allocations;
  });
  errno = error;
}

namespace {

// Like arrow::Status, it has a destructor, and so is returned through a hidden argument.
struct Status {
  ~Status() {}
  void* failure;
};

using Size = std::int64_t;
Status (*arrow_allocate)(void*, Size, Size, void**);
Status (*arrow_reallocate)(void*, Size, Size, Size, void**);
void (*arrow_free)(void*, void*, Size, Size);

// Arrow may take its memory from malloc, which must not count it again.
template <typename Call>
Status unseen(Call&& call) {
  Sampler::Unseen unseen;
  return call();
}

Status own_allocate(void* pool, Size nbytes, Size alignment, void** data) {
  Status status = unseen([&] { return arrow_allocate(pool, nbytes, alignment, data); });
  if (!status.failure) seen_native(*data, nbytes);
  return status;
}

Status own_reallocate(void* pool, Size before, Size nbytes, Size alignment, void** data) {
  sampler.freeing(*data);
  Status status = unseen([&] { return arrow_reallocate(pool, before, nbytes, alignment, data); });
  if (!status.failure) seen_native(*data, nbytes);
  return status;
}

void own_arrow_free(void* pool, void* data, Size nbytes, Size alignment) {
  sampler.freeing(data);
  arrow_free(pool, data, nbytes, alignment);
}

template <typename Function>
bool replace(void** slot, Function*& original, Function* own) {
  original = reinterpret_cast<Function*>(*slot);
  return overwrite_pointer(address_of(slot), code(own));
}

}  // namespace

void hook_arrow(void** allocate, void** reallocate, void** free) {
  if (arrow_free || !channels.is_open()) return;
  // In this order, no sample can miss its end.
  if (!replace(free, arrow_free, own_arrow_free)) return;
  if (replace(reallocate, arrow_reallocate, own_reallocate))
    replace(allocate, arrow_allocate, own_allocate);
}

}  // namespace dm
