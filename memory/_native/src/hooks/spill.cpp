#include "hooks/spill.hpp"

#include "hooks/hooks.hpp"
#include "os/disk.hpp"
#include "os/text.hpp"
#include "pool/allocate.hpp"
#include "pool/frames.hpp"
#include "pool/purge.hpp"

namespace dm {

Spill& spill = *new Spill;
std::atomic<bool> Spill::is_on_{false}, Spill::has_begun_{false};

void Spill::set_folder(const std::string& folder, const std::string& own_code) {
  std::lock_guard<std::mutex> held(mutex_);
  if (!folder.empty()) folder_ = folder;  // forks go on needing the last one
  own_code_ = own_code;
  is_on_ = !folder.empty();
  has_begun_ = has_begun_ || is_on_;
}

std::string Spill::folder() {
  std::lock_guard<std::mutex> held(mutex_);
  return is_on_ ? folder_ : "";
}

Gate::Room Spill::room(bool fresh) {
  Gate* gate = process.gate;
  return gate ? gate->room(fresh) : Gate::Room{};
}

// What the job would use without its caches.
u64 Spill::needed(const Gate::Room& job) {
  Pool* pool = purger.pool();
  return minus(job.used, pool ? pool->ledger->releasable() : 0);
}

Placement Spill::place(u64 nbytes) {
  Gate::Room job = room(false);
  auto left_for = [&](Outlook outlook) {
    return minus(ceiling_for(outlook, job.limit), needed(job) + job.shared_with_forks);
  };
  if (job.used + job.shared_with_forks + nbytes <= job.limit / 2) return {nbytes};

  u64 site = Lifetimes::site_of(process.sink ? process.sink->caller_hash() : 0, nbytes);
  Outlook outlook;
  {
    std::lock_guard<std::mutex> held(mutex_);
    outlook = lifetimes_.expect(site);
  }
  if (left_for(outlook) < nbytes) job = room(true);
  // Data that lasts is written once, and a temporary would be at every step.
  bool is_worth_room = outlook == Outlook::Brief && nbytes <= job.limit / 4;
  if (is_worth_room && left_for(outlook) < nbytes && make_room(nbytes, outlook)) job = room(true);
  u64 lasting = left_for(Outlook::Lasting), left = left_for(outlook);
  if (left < nbytes) left = round_down(outlook == Outlook::Brief ? left : lasting, GRANULE);
  u64 in_ram = std::min(left, nbytes);
  return {in_ram, site, in_ram > lasting};
}

void Spill::follow(u64 address, u64 nbytes, const Placement& placement) noexcept try {
  Ledger* ledger = hooked_blocks.find(address)->load()->pool->ledger;
  Range pages = Range{address, address + nbytes}.inner(SYSTEM_PAGE);
  std::lock_guard<std::mutex> held(mutex_);
  Lifetimes::Birth birth = lifetimes_.note_birth(placement.site, placement.borrows);
  blocks_[address] = {pages, {}, ledger, true, birth, ++serials_};
} catch (const std::bad_alloc&) {  // it is then a block like any other
}

bool Spill::forget(u64 address) {
  std::lock_guard<std::mutex> held(mutex_);
  auto found = blocks_.find(address);
  if (found == blocks_.end()) return true;
  if (found->second.on_file.size()) return false;
  lifetimes_.note_death(found->second.birth);
  blocks_.erase(found);
  return true;
}

// Zeros are left out, since a new file reads as those.
static bool write_sparsely(int descriptor, Range from) {
  return for_each_part_with_data(from, [&](Range part) {
    while (part.size()) {
      ssize_t done = pwrite(descriptor, pointer(part.from), part.size(), part.from - from.from);
      if (done < 0 && errno != EINTR) return false;
      part.from += std::max<ssize_t>(done, 0);
    }
    return true;
  });
}

// A new file, mapped over the addresses `at`. With their contents, it is mapped elsewhere. Gives 0
// on failure, with the cause in errno.
u64 Spill::map_file(const std::string& folder, u64 size, u64 at, bool with_contents) {
  int descriptor = create_unnamed_file(folder);
  if (descriptor < 0) return 0;
  void* mapped = MAP_FAILED;
  if (reserve_on_disk(descriptor, {0, size})) {
    if (!with_contents)
      mapped = mmap(pointer(at), size, READ_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
    else if (write_sparsely(descriptor, {at, at + size}))
      mapped = mmap(nullptr, size, READ_WRITE, MAP_SHARED, descriptor, 0);
  }
  int error = errno;
  close(descriptor);
  errno = error;
  if (mapped == MAP_FAILED) return 0;
  advise({address_of(mapped), address_of(mapped) + size}, MADV_DONTDUMP);
  return address_of(mapped);
}

std::string Spill::failure(const std::string& folder, u64 nbytes, int error) {
  std::string text = format_size(nbytes) + " could not spill to " + printable(folder) + ": ";
  if (error == ENOSPC && access(folder.c_str(), W_OK)) error = errno;
  if (error != ENOSPC) return text + std::strerror(error) + ".";
  return text + "the disk is full. It has " + format_size(disk_room(folder)) + " to spare.";
}

// `sign` is 1, or -1 wrapped round. The pool counts the RAM of its own blocks.
void Spill::count(const Large& large, u64 sign) {
  u64 on_file = sign * large.on_file.size(), head = sign * large.pages.size() - on_file;
  Lock lock(*large.ledger);
  large.ledger->spilled = large.ledger->spilled + on_file;
  for (HostFigures** each = process.host_figures; *each; ++each) {
    (*each)->spilled += on_file;
    if (large.is_pooled) {
      (*each)->committed[HOST_PAGES] -= on_file;
      (*each)->spilled_in_pool += on_file;
    } else {
      (*each)->committed[OTHER_PRIVATE] += head;
      (*each)->spilled_heads += head;
    }
  }
}

bool Spill::move_mapping(Range from, u64 to) {
  constexpr int FLAGS = MREMAP_MAYMOVE | MREMAP_FIXED;
  return mremap(pointer(from.from), from.size(), from.size(), FLAGS, pointer(to)) == pointer(to);
}

// It needs the lock.
void Spill::set_on_file(Large& large, u64 from, u64 files) {
  count(large, -1);
  large.on_file = {from, large.pages.to};
  mappings_ += files - std::exchange(large.files, files);
  count(large, 1);
}

void Spill::note_on_disk(u64 nbytes) {
  if (Gate* gate = process.gate) gate->note_spill(callers_line(), nbytes);
}

// The innermost that is not a library's, or else the innermost.
std::string Spill::callers_line() {
  std::string frames = process.sink ? process.sink->caller_frames() : "", own_code, found;
  {
    std::lock_guard<std::mutex> held(mutex_);
    own_code = own_code_;
  }
  for (const Frame& frame : split_frames(frames)) {
    std::string file = frame.file;
    bool is_library = frame.seems_installed() || !file.rfind(own_code, 0);
    if (found.empty() || !is_library)
      found = file.substr(minus(file.size(), 200)) + ":" + frame.line + " in " + frame.function;
    if (!is_library) break;
  }
  return found.empty() ? "(no Python line)" : found;
}

// Its pages are touched at once, since the job can follow only a pool's unwritten ones.
static bool take_head(Range head) {
  if (!head.size()) return true;
  if (mprotect(pointer(head.from), head.size(), READ_WRITE)) return false;
  if (!populate(head))
    for (u64 at = head.from; at < head.to; at += SYSTEM_PAGE)
      *static_cast<volatile u8*>(pointer(at)) = 0;
  return true;
}

u64 Spill::allocate(Pool& pool, u64 nbytes, const Placement& placement, std::string& why) {
  if (!is_admitted(pool, nbytes, nullptr)) return 0;
  if (mappings_ >= MOST_FILES) {
    why = "No more can spill: " + std::to_string(MOST_FILES) + " blocks are on files already.";
    return 0;
  }
  std::string where = folder(), line = callers_line();
  u64 size = round_up(nbytes, SYSTEM_PAGE);
  Admission admitted(pool, placement.in_ram);
  u64 head = admitted && placement.in_ram && has_room(0, Outlook::Brief) ? placement.in_ram : 0;
  u64 address = map_anonymous(size, MAP_NORESERVE, 0, PROT_NONE);
  Large large{{address, address + size}, {address + head, address + size}, pool.ledger, false, {}};
  if (!address || !map_file(where, size - head, address + head, false) ||
      !take_head({address, address + head})) {
    int error = errno;
    if (address) unmap(large.pages);
    why = failure(where, size - head, error);
    return 0;
  }
  auto* entry = hooked_blocks.find_or_add(address);
  Block* b = entry ? adopt(*pool.hook_caches.load()->spilled, address, size, nbytes) : nullptr;
  if (!b) {
    unmap(large.pages);
    return 0;
  }
  entry->store(b, std::memory_order_release);
  {
    std::lock_guard<std::mutex> held(mutex_);
    large.birth = lifetimes_.note_birth(placement.site, placement.borrows && head);
    large.serial = ++serials_;
    large.files = 1;
    count(blocks_[address] = large, 1);
    ++mappings_;
  }
  if (Gate* gate = process.gate) gate->note_spill(line, size - head);
  return address;
}

bool Spill::release(Block* b) {
  Large large;
  {
    std::lock_guard<std::mutex> held(mutex_);
    auto found = blocks_.extract(user_address(b));
    if (!found) return false;
    large = found.mapped();
    lifetimes_.note_death(large.birth);
    if (!large.on_file.size()) return false;
    mappings_ -= large.files;
  }
  Pool& pool = *b->pool;
  u64 on_file = large.on_file.size();
  bool is_ram =
      large.is_pooled && map_anonymous(on_file, MAP_FIXED | MAP_NORESERVE, large.on_file.from);
  count(large, -1);
  if (large.is_pooled) {
    if (!is_ram) return true;  // it is never reused
    // The pages that were on the file would join the cache with no claim on the job's limit.
    hook_free(pointer(user_address(b)));
    purge(pool, on_file);
    return true;
  }
  hooked_blocks.find(large.pages.from)->store(nullptr, std::memory_order_relaxed);
  hooked_blocks.shrink(large.pages);
  free_block(b);
  unmap(large.pages);
  return true;
}

bool Spill::is_spilled(u64 address) {
  std::lock_guard<std::mutex> held(mutex_);
  auto found = blocks_.find(address);
  return found != blocks_.end() && found->second.on_file.size();
}

bool Spill::has_room(u64 nbytes, Outlook outlook) {
  for (bool fresh : {false, true}) {
    Gate::Room job = room(fresh);
    if (needed(job) + job.shared_with_forks + nbytes <= ceiling_for(outlook, job.limit))
      return true;
  }
  return false;
}

}  // namespace dm
