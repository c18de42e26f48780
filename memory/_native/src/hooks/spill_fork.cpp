// A fork of a process that may spill gets its own copy of the large blocks, on files.
//
// A file's mapping would be common to both. A private one, like the RAM that a fork inherits, takes
// RAM for each page that either then writes, which nothing can refuse. So the two share only as
// much RAM as the job has room to copy.
#include "hooks/spill.hpp"
#include "os/disk.hpp"
#include "os/fork.hpp"

namespace dm {

u64 Spill::bytes_forks_may_share() {
  if (!is_on_) return UNLIMITED;
  Gate::Room job = room(true);
  return minus(ceiling_for(Outlook::Uncertain, job.limit), needed(job));
}

// By address, so that one fork after another shares the same blocks. It needs the lock.
std::vector<Spill::Large*> Spill::to_copy(u64 may_share) {
  std::vector<Large*> found;
  for (auto& [address, each] : blocks_)
    if (each.on_file.size() || each.pages.size() > may_share)
      found.push_back(&each);
    else
      may_share -= each.pages.size();
  return found;
}

std::string Spill::why_no_fork() {
  u64 may_share = bytes_forks_may_share(), nbytes = 0;
  std::lock_guard<std::mutex> held(mutex_);
  for (Large* each : to_copy(may_share)) nbytes += each->pages.size();
  return !nbytes || nbytes <= disk_room(folder_) ? "" : failure(folder_, nbytes, ENOSPC);
}

void Spill::before_fork() {
  u64 may_share = UNLIMITED;
  try {
    if (has_begun_) may_share = bytes_forks_may_share();
  } catch (const std::bad_alloc&) {
  }
  mutex_.lock();
  try {
    std::vector<Large*> wanted = to_copy(may_share);
    copies_.reserve(wanted.size());
    for (Large* each : wanted) {
      u64 address = map_file(folder_, each->pages.size(), each->pages.from, true);
      if (!address) {
        fork_failure_ = failure(folder_, each->pages.size(), errno);
        break;
      }
      copies_.push_back({each, address});
    }
  } catch (const std::bad_alloc&) {
    fork_failure_ = "No memory.";  // short, so that it needs none
  }
}

// A fork cannot be refused from here, and its child must not write into its parent's blocks.
static void end_child(const char* why) {
  dprintf(STDERR_FILENO, "memory: a fork ends, since it has no copy of its parent's data. %s\n",
          why);
  _exit(1);
}

void Spill::after_fork(bool in_child) {
  if (in_child && !fork_failure_.empty()) end_child(fork_failure_.c_str());
  u64 copied = 0;
  for (auto [large, address] : copies_) {
    u64 size = large->pages.size();
    copied += size;
    if (!in_child) {
      unmap({address, address + size});
      continue;
    }
    if (!move_mapping({address, address + size}, large->pages.from))
      end_child(std::strerror(errno));
    set_on_file(*large, large->pages.from, 1);
  }
  copies_.clear();
  fork_failure_.clear();
  mutex_.unlock();
  if (Gate* gate = process.gate; gate && copied && !in_child) gate->note_spill(FORK_COPIES, copied);
}

static ForkHandlers fork_handlers(
    ForkStage::Spill, [] { spill.before_fork(); },
    [](bool in_child) { spill.after_fork(in_child); });

}  // namespace dm
