// Plain calls to the system. None is made under a place's lock, and none uses malloc: a thread's
// first malloc costs 64 MiB of address space, which the housekeeper must not take from a program.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>

#include "os/checks.hpp"
#include "os/file_text.hpp"

namespace dm {

extern const u64 SYSTEM_PAGE;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

// For a failure that nothing can make good. Each `call` is reported once, with the cause in errno.
void report_failure(const char* call, const char* effect);

// False if the system refuses. Callers ignore that where the advice is only a hint.
bool advise(Range pages, int advice);

// Gives 0 on failure.
u64 map_anonymous(u64 size, int flags, u64 at = 0, int access = READ_WRITE);

// For pinned memory, which must stay on the same pages across a fork. Gives 0 on failure.
u64 map_shared(u64 size);

// It fails where a hole would take the process past Linux's limit on mappings.
void unmap(Range range);

// Aligned to a granule. Linux maps downwards, so keeping the top part leaves no gap to the last
// mapping, and the two count as one against its limit of 65,530.
u64 map_aligned(u64 size, int flags, int access = READ_WRITE);
void advise_huge_pages(Range range, bool wanted);

// Those at the ends of a range. What is discarded of a huge page otherwise stays charged to the
// container until memory runs short.
void split_huge_pages(Range pages);

// Gives whole pages back, and leaves them reading as zero.
void discard_pages(Range range);
bool is_resident(u64 address);
u64 resident_part(Range pages);

// Spares a fault for each untouched page that is about to be read. They stay without memory.
void prepare_to_read(Range range);

// Allocates and maps pages in one call. False if there is no room, or the kernel is too old.
bool populate(Range range);

// Zeroed memory for the core's own tables, which costs a page at a time as it is touched.
void* map_table(u64 size);

template <typename T>
class MappedArray {
 public:
  explicit MappedArray(u64 count)
      : size_((count + 1) * sizeof(T)), items_(static_cast<T*>(map_table(size_))) {
    if (!items_) throw std::bad_alloc();
  }
  ~MappedArray() { unmap({address_of(items_), address_of(items_) + size_}); }
  MappedArray(const MappedArray&) = delete;

  T& operator[](u64 index) const { return items_[index]; }

 private:
  u64 size_;
  T* items_;
};

// Has malloc give back what it holds unused.
void trim_malloc();

// The whole number at the start of `text`, which a space or the end must follow.
u64 parse_number(const char* text, u64 otherwise);

// The number that follows `key` and any blanks, or 0.
u64 number_after(const char* text, const char* key);

extern const bool STRICT_OVERCOMMIT;

// Undoes mprotect, madvise and mlock on whole pages. With `dumped` they are part of a core dump
// again too.
void reset_attributes(Range pages, bool dumped);

// Under `ulimit -v`, strict overcommit or mlockall, what we reserve is lost to the program.
bool address_space_is_free();

}  // namespace dm
