// Device memory and pinned host memory.
//
// A device address cannot be read by the CPU. Its bytes lie in one sparse file, which another
// process can open for IPC.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <memory>

#include "state.hpp"

namespace sim {

constexpr u64 SPACE = u64{1} << 44;  // of device addresses, and of the file. Neither is reused.
inline bool are_peers = true, has_rdma = true;
inline int file = -1;
inline char* file_bytes = nullptr;
inline u64 first_address = 0, addresses_used = 0, file_used = 0;

struct Range {
  u64 from = 0, to = 0;
  bool overlaps(Range other) const { return from < other.to && other.from < to; }
};

// Physical memory. It goes back when its handle and its last mapping have gone.
struct Pages {
  int device;
  u64 size, offset;
  char* bytes;
  bool imported = false, for_rdma = false;

  ~Pages() {
    if (imported) {
      munmap(bytes, size);
      return;
    }
    devices[device].used -= size;
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  }
};

inline std::shared_ptr<Pages> new_pages(int index, u64 size) {
  Device& device = device_at(index);
  require(size <= device.capacity && device.used + size <= device.capacity,
          cudaErrorMemoryAllocation);
  device.used += size;
  u64 offset = std::exchange(file_used, file_used + round_up(size, GRANULE));
  return std::shared_ptr<Pages>(new Pages{index, size, offset, file_bytes + offset});
}

inline u64 new_addresses(u64 size) {
  require(size < SPACE / 2 && addresses_used + size < SPACE - GRANULE, cudaErrorMemoryAllocation);
  return first_address + std::exchange(addresses_used, addresses_used + round_up(size, GRANULE));
}

enum class Origin { Malloc, StreamOrdered, Virtual, Ipc };

struct Mapping {
  u64 size;
  std::shared_ptr<Pages> pages;
  Origin origin;
  bool accessible = true;
  bool peers_have_access = false;
};

struct Pin {
  u64 size;
  bool registered;  // and not made by cudaHostAlloc
};

inline auto& mappings = *new std::map<u64, Mapping>;
inline auto& pins = *new std::map<u64, Pin>;

// The entry whose range has the address, or null.
template <typename Map>
typename Map::value_type* around(Map& map, u64 address) {
  auto found = map.upper_bound(address);
  if (found == map.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &*found : nullptr;
}

inline bool is_device_address(u64 address) { return address - first_address < SPACE; }

inline u64 map_new(std::shared_ptr<Pages> pages, Origin origin) {
  u64 address = new_addresses(pages->size);
  mappings[address] = {pages->size, pages, origin};
  return address;
}

// The bytes at an address, with `size` cut to those that are contiguous. Null if none are mapped.
inline char* bytes_at(u64 address, u64& size) {
  if (!is_device_address(address)) return pointer(address);
  auto* found = around(mappings, address);
  if (!found || !found->second.accessible) return nullptr;
  size = std::min(size, found->first + found->second.size - address);
  return found->second.pages->bytes + (address - found->first);
}

inline bool is_mapped(Range range) {
  for (u64 size; range.from < range.to; range.from += size)
    if (!bytes_at(range.from, size = range.to - range.from)) return false;
  return true;
}

// A sample of a host range, to tell whether the host has written it.
inline u64 fingerprint(Range range) {
  u64 hash = 0, step = (range.to - range.from) / 4096 | 1;
  for (u64 at = range.from; at < range.to; at += step) hash = hash * 1099511628211 + *pointer(at);
  return hash;
}

}  // namespace sim
