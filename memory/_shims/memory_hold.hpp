// For the tensor shim: keeping a storage's memory from being freed by `resize_` or `share_memory_`
// while a stream may touch it.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace {

// The storage gets a deleter of ours, and keeps its context, by which torch knows pinned memory.
// Its own deleter is never put back, since another thread may be resizing it by then.
class MemoryHold {
 public:
  explicit MemoryHold(c10::StorageImpl* storage)
      : storage_(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)) {
    c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    // torch knows mapped files, which have no allocator, and lazy clones by their deleters.
    if (!data.get_context() || !storage->allocator() || c10::impl::cow::is_cow_data_ptr(data))
      return;
    std::lock_guard lock(mutex());
    auto [entry, is_new] = entries().try_emplace(data.get_context(), Entry{data.get_deleter()});
    if (!data.compare_exchange_deleter(is_new ? data.get_deleter() : release, release)) return;
    ++entry->second.users;
    context_ = data.get_context();
  }

  ~MemoryHold() {
    if (context_) release(context_);
  }

  MemoryHold(const MemoryHold&) = delete;

 private:
  struct Entry {
    c10::DeleterFnPtr deleter;
    size_t users = 1;  // the storage, and the holds
  };

  static void release(void* context) {
    std::unique_lock lock(mutex());
    auto entry = entries().find(context);
    if (--entry->second.users) return;
    c10::DeleterFnPtr deleter = entry->second.deleter;
    entries().erase(entry);
    lock.unlock();
    deleter(context);
  }

  // Storages use these two until the very end.
  static std::unordered_map<void*, Entry>& entries() {
    static auto& by_context = *new std::unordered_map<void*, Entry>;
    return by_context;
  }

  static std::mutex& mutex() {
    static std::mutex& guard = []() -> std::mutex& {
      auto unlock = [] { mutex().unlock(); };
      pthread_atfork([] { mutex().lock(); }, unlock, unlock);
      return *new std::mutex;
    }();
    return guard;
  }

  c10::intrusive_ptr<c10::StorageImpl> storage_;
  void* context_ = nullptr;
};

}  // namespace
