// torch's CPU allocator, on our pool. Compiled on first use against the installed torch.
#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include "hook_api.hpp"

namespace {

const dm_hook_api* api = nullptr;
c10::Allocator* previous = nullptr;

// oneDNN frees through whichever allocator is current, so the pointer may not be ours.
void release(void* data) {
  if (!data) return;
  c10::profiledCPUMemoryReporter().Delete(data);
  if (!api->release(data)) previous->raw_deallocate(data);
}

struct PoolAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = nullptr;
    if (nbytes == 0 || !api->allocate(nbytes, &data)) return previous->allocate(nbytes);
    if (!data) c10::profiledCPUMemoryReporter().OutOfMemory(nbytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data, api->failure());
    c10::profiledCPUMemoryReporter().New(data, nbytes);
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* dst, const void* src, size_t count) const override {
    default_copy_data(dst, src, count);
  }
};

}  // namespace

// Gives the allocator, or null if torch keeps one of higher priority.
extern "C" __attribute__((visibility("default"))) void* dm_register(const dm_hook_api* hooks) {
  static c10::Allocator* allocator = new PoolAllocator;  // torch uses it until the very end
  if (!previous) {
    api = hooks;
    previous = c10::GetCPUAllocator();
    c10::SetCPUAllocator(allocator);
  }
  return c10::GetCPUAllocator() == allocator ? allocator : nullptr;
}
