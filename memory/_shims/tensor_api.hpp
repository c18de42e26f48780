// What the handles need from torch's C++. The two are built apart, so this is plain C.
//
// No call throws. A storage is a c10::StorageImpl, and a tensor is its Python object.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct dm_device {
  int type, index;  // the type is a c10::DeviceType
};

// Of a contiguous tensor. `offset` counts elements.
struct dm_layout {
  int scalar_type;
  size_t ndim;
  const int64_t* sizes;
  int64_t offset;
};

// Memory that a storage borrows. `holder` keeps it, until the storage dies or moves off it.
struct dm_bytes {
  dm_device device;
  void* data;
  size_t nbytes;
  void* holder;
  void* allocator;  // which the storage grows from; null for the CPU's
  // If the bytes begin an allocation of torch's: that allocation. torch's record_stream then works
  // on the storage, but a move lets go of the holder only at `release_holder`.
  void* allocation;
};

// What the tensors on some bytes have in common. Both are null at first.
struct dm_aliases {
  void* storage;  // a weak reference
  void* version;  // their version counter
};

#define DM_NO_STREAM INT64_MIN

struct dm_tensor_api {
  // Set by the caller, and called from any thread.
  void (*release)(void* holder);
  // A storage with an `allocation` is about to move.
  void (*before_move)();
  // A sleeping storage refuses to grow, by when torch has changed a tensor's shape.
  void (*before_refused_move)();

  // A tensor with a new storage. It takes over the caller's claim on the holder, also if it fails.
  void* (*tensor_at)(const dm_bytes*, const dm_layout*, dm_aliases*);
  // A tensor of a storage that the caller has locked.
  void* (*tensor_in)(dm_aliases*, const dm_layout*);
  // Keeps the storage alive until `unlock`. False if it has died, or no longer starts at `data`.
  bool (*lock)(dm_aliases*, const void* data);
  void (*unlock)(dm_aliases*);
  void (*forget)(dm_aliases*);

  // These need the storage locked.
  void (*set_nbytes)(dm_aliases*, size_t);
  bool (*is_resizable)(dm_aliases*);
  void (*fix_size)(dm_aliases*);
  // Its Python object, if it has one, and the lock are among them.
  size_t (*storage_users)(dm_aliases*, void** python_object);
  // Whether it has no user beside the lock, and is still as `tensor_at` made it.
  bool (*is_idle)(dm_aliases*, const void* data, const void* holder);
  // With a message, each use of its data raises that. False if this torch cannot undo it.
  bool (*set_asleep)(dm_aliases*, const char* message, void* allocator);
  // Puts a c10::TensorImpl on `to`. It takes that version counter too, if it had that of `from`.
  void (*move_tensor)(void* tensor, dm_aliases* from, dm_aliases* to, int64_t offset);

  void (*release_holder)(dm_aliases*);
  bool (*has_tensor)(dm_aliases*, void* tensor);
  bool (*reshape)(void* tensor, const dm_layout*);

  uint32_t (*version)(dm_aliases*);
  void (*set_version)(dm_aliases*, uint32_t);
  void (*bump_version)(dm_aliases*);
  void (*share_version)(dm_aliases* to, dm_aliases* from);

  // An allocation from one of torch's allocators, for a stream.
  void* (*allocate)(void* allocator, dm_device, int64_t stream, size_t nbytes, uint64_t* address);
  void (*free)(void* allocation);
  bool (*record_allocation)(void* allocation, dm_device, int64_t stream);
  // False for a storage whose streams torch's allocator would ignore.
  bool (*record_storage)(void* storage, dm_device, int64_t stream);
  int64_t (*current_stream)(dm_device);

  // Keeps a storage's present memory until `end_hold`, even if the storage moves off it.
  void* (*hold_memory)(void* storage);
  void (*end_hold)(void* hold);

  // These read a sample, which is a c10::TensorImpl.
  int (*scalar_type_of)(void* tensor);
  void* (*allocator_of)(void* tensor);

  // Why this thread's last call gave null.
  const char* (*failure)();
};
