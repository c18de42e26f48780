// Tensors, storages and streams with no Python. Compiled on first use against the installed torch.
//
// It uses c10 alone, whose headers compile in seconds and need no vendor's toolkit.
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/TensorOptions.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <cstring>

#include "tensor_api.hpp"
#include "memory_hold.hpp"

namespace at {
class TensorBase;  // which is one TensorPointer
}
__attribute__((visibility("default"))) PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace {

using TensorPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using StoragePointer = c10::intrusive_ptr<c10::StorageImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
constexpr c10::StorageImpl::use_byte_size_t IN_BYTES;
static_assert(sizeof(c10::VariableVersion) == sizeof(void*));

extern dm_tensor_api api;
thread_local std::string failure;

template <typename Result, typename Body>
Result or_else(Result failed, Body&& body) noexcept {
  try {
    return body();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failed;
}

c10::Device device_of(dm_device device) {
  return {c10::DeviceType(device.type), c10::DeviceIndex(device.type ? device.index : -1)};
}

c10::Stream stream_of(dm_device device, int64_t id) {
  return c10::Stream(c10::Stream::UNSAFE, device_of(device), id);
}

c10::StorageImpl* storage_of(dm_aliases* aliases) {
  return static_cast<c10::StorageImpl*>(aliases->storage);
}
c10::VariableVersion& version_of(dm_aliases* aliases) {
  return *reinterpret_cast<c10::VariableVersion*>(&aliases->version);
}
c10::TensorImpl& as_tensor(void* tensor) { return *static_cast<c10::TensorImpl*>(tensor); }
c10::DataPtr& as_allocation(void* allocation) { return *static_cast<c10::DataPtr*>(allocation); }

c10::Allocator* allocator_or_cpu(void* allocator) {
  return allocator ? static_cast<c10::Allocator*>(allocator) : c10::GetAllocator(c10::kCPU);
}

// Says when a storage is about to move. A torch build has one kind of device, with one allocator.
struct AnnouncingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    api.before_move();
    return upstream->allocate(nbytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return upstream->raw_deleter(); }
  void copy_data(void* dst, const void* src, size_t count) const override {
    upstream->copy_data(dst, src, count);
  }

  c10::Allocator* upstream = nullptr;
};

struct SleepingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t) override {
    api.before_refused_move();
    TORCH_CHECK(false, "this tensor belongs to a Buffer that is asleep; call its wake() first");
  }
  void copy_data(void*, const void*, size_t) const override {}
};

// Storages use them until the very end.
AnnouncingAllocator& announcing = *new AnnouncingAllocator;
SleepingAllocator& sleeping = *new SleepingAllocator;

// torch records streams only for a DataPtr with its allocator's own deleter. So this has that
// deleter, with no context for it to free, and keeps its holder itself.
struct RecordableStorage final : c10::StorageImpl {
  explicit RecordableStorage(const dm_bytes& bytes)
      : StorageImpl(IN_BYTES, int64_t(bytes.nbytes),
                    c10::DataPtr(bytes.data, nullptr, as_allocation(bytes.allocation).get_deleter(),
                                 device_of(bytes.device)),
                    &announcing, true),
        holder_(bytes.holder) {}
  ~RecordableStorage() override { release_holder(); }

  void release_resources() override {
    StorageImpl::release_resources();
    release_holder();
  }

  void release_holder() {
    if (holder_) api.release(std::exchange(holder_, nullptr));
  }

 private:
  void* holder_;
};

StoragePointer new_storage(const dm_bytes& bytes) {
  c10::Allocator* allocator = allocator_or_cpu(bytes.allocator);
  if (bytes.allocation) {
    announcing.upstream = allocator;
    return c10::make_intrusive<RecordableStorage>(bytes);
  }
  c10::DataPtr borrowed(bytes.data, bytes.holder, api.release, device_of(bytes.device));
  return StoragePointer::make(IN_BYTES, int64_t(bytes.nbytes), std::move(borrowed), allocator,
                              true);
}

void* wrap(StoragePointer storage, const dm_layout& layout, dm_aliases* aliases) {
  std::optional<c10::InferenceMode> ordinary;
  if (c10::InferenceMode::is_enabled()) ordinary.emplace(false);
  auto type = c10::ScalarType(layout.scalar_type);
  c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, storage->device()));
  auto tensor =
      TensorPointer::make(c10::Storage(std::move(storage)), keys, c10::scalarTypeToTypeMeta(type));
  tensor->set_sizes_contiguous(c10::IntArrayRef(layout.sizes, layout.ndim));
  if (layout.offset) tensor->set_storage_offset(layout.offset);
  if (aliases->version)
    tensor->set_version_counter(version_of(aliases));
  else
    version_of(aliases) = tensor->version_counter();
  return THPVariable_Wrap(reinterpret_cast<const at::TensorBase&>(tensor));
}

void* tensor_at(const dm_bytes* bytes, const dm_layout* layout, dm_aliases* aliases) {
  return or_else<void*>(nullptr, [&] {
    StoragePointer storage = new_storage(*bytes);
    aliases->storage = WeakStorage(storage).release();
    return wrap(std::move(storage), *layout, aliases);
  });
}

void* tensor_in(dm_aliases* aliases, const dm_layout* layout) {
  return or_else<void*>(nullptr, [&] {
    return wrap(StoragePointer::reclaim_copy(storage_of(aliases)), *layout, aliases);
  });
}

StoragePointer if_alive(dm_aliases* aliases) {
  if (!aliases->storage) return {};
  WeakStorage weak = WeakStorage::reclaim(storage_of(aliases));
  StoragePointer storage = weak.lock();
  weak.release();
  return storage;
}

bool lock(dm_aliases* aliases, const void* data) {
  StoragePointer storage = if_alive(aliases);
  return storage && storage->_mutable_data_ptr_no_checks().get() == data && storage.release();
}

void forget(dm_aliases* aliases) {
  if (aliases->storage) WeakStorage::reclaim(storage_of(aliases));
  version_of(aliases).~VariableVersion();
}

size_t storage_users(dm_aliases* aliases, void** python_object) {
  *python_object = storage_of(aliases)->pyobj_slot()->load_pyobj();
  return c10::raw::intrusive_ptr::use_count(storage_of(aliases));
}

bool is_idle(dm_aliases* aliases, const void* data, const void* holder) {
  void* python_object;
  if (storage_users(aliases, &python_object) > 1 || python_object) return false;
  c10::StorageImpl& storage = *storage_of(aliases);
  const c10::DataPtr& now = storage._mutable_data_ptr_no_checks();
  bool is_ours = now.get() == data && (!now.get_context() || now.get_context() == holder);
  return is_ours && storage.resizable();
}

// A template, since older releases lack the second call. The first keeps the data, despite its
// name.
template <typename Storage>
bool set_asleep(Storage& storage, const char* message, void* allocator) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (message)
      storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
    else
      storage.clear_data_ptr_access_error_msg_();
    storage.set_allocator(message ? &sleeping : allocator_or_cpu(allocator));
    return true;
  }
  return false;
}

void move_tensor(void* given, dm_aliases* from, dm_aliases* to, int64_t offset) {
  c10::TensorImpl& tensor = as_tensor(given);
  tensor.set_storage_keep_dtype(c10::Storage(StoragePointer::reclaim_copy(storage_of(to))));
  tensor.set_storage_offset(offset);
  if (!std::memcmp(&tensor.version_counter(), &from->version, sizeof from->version))
    tensor.set_version_counter(version_of(to));
}

void release_holder(dm_aliases* aliases) {
  if (StoragePointer storage = if_alive(aliases))
    static_cast<RecordableStorage&>(*storage).release_holder();
}

bool reshape(void* tensor, const dm_layout* layout) {
  return or_else(false, [&] {
    as_tensor(tensor).set_sizes_contiguous(c10::IntArrayRef(layout->sizes, layout->ndim));
    return true;
  });
}

int64_t current_stream(dm_device device) {
  return or_else<int64_t>(DM_NO_STREAM, [&] {
    auto* calls = c10::impl::getDeviceGuardImpl(c10::DeviceType(device.type));
    return calls->getStream(device_of(device)).id();
  });
}

void* allocate(void* allocator, dm_device device, int64_t stream, size_t nbytes,
               uint64_t* address) {
  return or_else<void*>(nullptr, [&] {
    // Also on the current device, since torch may have put off telling the runtime of a switch.
    c10::DeviceGuard on_device(device_of(device));
    c10::OptionalStreamGuard on_stream;
    if (current_stream(device) != stream) on_stream.reset_stream(stream_of(device, stream));
    auto* allocation = new c10::DataPtr(static_cast<c10::Allocator*>(allocator)->allocate(nbytes));
    *address = reinterpret_cast<uint64_t>(allocation->get());
    return allocation;
  });
}

bool record(const c10::DataPtr& data, dm_device device, int64_t stream) {
  return or_else(false, [&] {
    auto* calls = c10::impl::getDeviceGuardImpl(c10::DeviceType(device.type));
    calls->recordDataPtrOnStream(data, stream_of(device, stream));
    return true;
  });
}

// Sending a storage to another process replaces its deleter, and torch then ignores its streams.
bool record_storage(void* given, dm_device device, int64_t stream) {
  auto& storage = *static_cast<c10::StorageImpl*>(given);
  return storage.resizable() && or_else(false, [&] {
           return storage.data_ptr().get_deleter() == storage.allocator()->raw_deleter() &&
                  record(storage.data_ptr(), device, stream);
         });
}

dm_tensor_api api = {
    .tensor_at = tensor_at,
    .tensor_in = tensor_in,
    .lock = lock,
    .unlock = [](dm_aliases* aliases) { StoragePointer::reclaim(storage_of(aliases)); },
    .forget = forget,
    .set_nbytes = [](dm_aliases* aliases, size_t n) { storage_of(aliases)->set_nbytes(n); },
    .is_resizable = [](dm_aliases* aliases) { return storage_of(aliases)->resizable(); },
    .fix_size = [](dm_aliases* aliases) { storage_of(aliases)->set_resizable(false); },
    .storage_users = storage_users,
    .is_idle = is_idle,
    .set_asleep =
        [](dm_aliases* aliases, const char* message, void* allocator) {
          return set_asleep(*storage_of(aliases), message, allocator);
        },
    .move_tensor = move_tensor,
    .release_holder = release_holder,
    .has_tensor =
        [](dm_aliases* aliases, void* tensor) {
          return as_tensor(tensor).unsafe_storage().unsafeGetStorageImpl() == storage_of(aliases);
        },
    .reshape = reshape,
    .version = [](dm_aliases* aliases) { return version_of(aliases).current_version(); },
    .set_version = [](dm_aliases* aliases, uint32_t n) { version_of(aliases).set_version(n); },
    .bump_version = [](dm_aliases* aliases) { version_of(aliases).bump(); },
    .share_version = [](dm_aliases* to, dm_aliases* from) { version_of(to) = version_of(from); },
    .allocate = allocate,
    .free = [](void* allocation) { delete &as_allocation(allocation); },
    .record_allocation =
        [](void* allocation, dm_device device, int64_t stream) {
          return record(as_allocation(allocation), device, stream);
        },
    .record_storage = record_storage,
    .current_stream = current_stream,
    .hold_memory =
        [](void* storage) {
          return or_else<void*>(
              nullptr, [&] { return new MemoryHold(static_cast<c10::StorageImpl*>(storage)); });
        },
    .end_hold = [](void* hold) { delete static_cast<MemoryHold*>(hold); },
    .scalar_type_of = [](void* tensor) { return int(as_tensor(tensor).dtype().toScalarType()); },
    .allocator_of = [](void* tensor) -> void* { return as_tensor(tensor).storage().allocator(); },
    .failure = [] { return failure.c_str(); },
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void* dm_tensors() { return &api; }
