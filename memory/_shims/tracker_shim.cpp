// Reports the work of torch's device allocator to the core. Compiled on first use against the
// installed torch, with DM_CUDA, DM_ROCM or DM_XPU defined.
#include <ATen/ThreadLocalPythonObjects.h>

#include "hook_api.hpp"

#if defined(DM_CUDA)
#include <c10/cuda/CUDACachingAllocator.h>
namespace allocator = c10::cuda::CUDACachingAllocator;
#elif defined(DM_ROCM)
#include <c10/hip/HIPCachingAllocator.h>
// Which of the two has the allocator depends on torch's version.
namespace c10::hip::HIPCachingAllocator {}
namespace c10::cuda::CUDACachingAllocator {}
namespace allocator {
using namespace c10::hip::HIPCachingAllocator;
using namespace c10::cuda::CUDACachingAllocator;
}  // namespace allocator
#else
// Its own header would need a SYCL compiler.
#include <c10/core/CachingDeviceAllocator.h>
namespace c10::xpu::XPUCachingAllocator {
C10_IMPORT void attachAllocatorTraceTracker(CachingDeviceAllocator::AllocatorTraceTracker);
}
namespace allocator = c10::xpu::XPUCachingAllocator;
#endif

namespace {

const dm_tracker_api* api = nullptr;
thread_local size_t refused_bytes = 0;
thread_local void* refused_stream = nullptr;

// torch hands a thread's named objects on to autograd's threads. Ours is no Python object, which
// would need the interpreter lock when a thread ends. Only we look at it.
using Inherited = at::impl::ThreadLocalPythonObjects;
const std::string& TAGS = *new std::string("device_memory.tags");

void share_tags(const void* tags) {
  auto* pointer = static_cast<c10::SafePyObject*>(const_cast<void*>(tags));
  Inherited::set(TAGS, std::shared_ptr<c10::SafePyObject>(pointer, api->release_tags));
}

const void* inherited_tags() {
  return Inherited::contains(TAGS) ? Inherited::get(TAGS).get() : nullptr;
}

const auto track = [](const auto& entry) {
  using Entry = std::decay_t<decltype(entry)>;
  if (entry.action_ == Entry::ALLOC)
    api->note_allocation(entry.device_, entry.addr_, entry.size_, uint64_t(entry.stream_),
                         inherited_tags);
  else if (entry.action_ == Entry::FREE_REQUESTED)
    api->note_free(entry.device_, entry.addr_);
  else if (entry.action_ == Entry::OOM)
    refused_bytes = entry.size_, refused_stream = entry.stream_;
};

#ifndef DM_XPU
// torch is about to throw, and shows no observer its message. So this asks once more to get it, and
// throws it with ours. Observers that come after this one are called by that second request.
void explain(int64_t device, size_t, size_t, size_t device_free) {
  static thread_local bool asking = false;
  if (asking || !refused_bytes) return;
  size_t nbytes = std::exchange(refused_bytes, 0);
  const char* ours = api->explain_refusal(device, nbytes, device_free, uint64_t(refused_stream));
  if (!ours) return;
  std::string added = ours, message;
  try {
    asking = true;
    allocator::raw_delete(allocator::raw_alloc(nbytes));
  } catch (const c10::OutOfMemoryError& error) {
    message = error.what_without_backtrace();
  } catch (...) {
    asking = false;
    throw;
  }
  asking = false;
  TORCH_CHECK_WITH(OutOfMemoryError, message.empty(), message, "\n", added);
}
#endif

}  // namespace

// Once, after torch has started its allocator. torch offers no way to detach. Gives the function
// that is to hear of each change of a thread's tags, or null if torch refuses.
extern "C" __attribute__((visibility("default"))) void* dm_attach(const dm_tracker_api* tracker) {
  api = tracker;
  try {
    allocator::attachAllocatorTraceTracker(track);
#ifndef DM_XPU
    allocator::attachOutOfMemoryObserver(explain);
#endif
  } catch (const std::exception&) {
    return nullptr;
  }
  return reinterpret_cast<void*>(share_tags);
}
