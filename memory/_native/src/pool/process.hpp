// All that belongs to the process, and not to a place. The features plug in here.
//
// The library's globals are never destroyed. torch frees tensors from its own static destructors,
// and daemon threads go on allocating while the process exits.
#pragma once

#include "pool/charge.hpp"
#include "os/mutex.hpp"

namespace dm {

struct Event;
struct Ledger;
struct Pool;
class Lock;

// What a pool asks before it commits host pages. The job is one.
class Gate {
 public:
  struct Claim {
    u64 nbytes = 0;
    void* state = nullptr;  // the gate's own
  };

  // Of the job that has the least.
  struct Room {
    u64 limit = UNLIMITED, used = 0;  // `used` is without other processes' caches
    u64 shared_with_forks = 0;        // what `used` would grow by if those pages were written
  };

  // These are called with no lock held. A claim that is granted lasts until its pages are counted.
  virtual bool claim(Pool& pool, Claim& claim) = 0;
  virtual void end_claim(const Claim& claim) = 0;
  // If it has refused this thread's last claim: its limit, and what to say beside that.
  virtual bool explain(u64& limit, std::string& details) = 0;
  virtual u64 headroom() = 0;
  // Unless it is `fresh`, it costs no system call and errs towards less room.
  virtual Room room(bool /*fresh*/) { return {}; }
  virtual void note_spill(std::string_view /*line*/, u64 /*nbytes*/) {}
  virtual bool is_past_soft_limit() { return false; }
  // HostPages has mapped or unmapped a range.
  virtual void note_mappings() {}
};

// Where events go. The recorder is one.
class Sink {
 public:
  virtual void take(Lock& lock, Event event) = 0;

  // These are called with no lock held. The stack comes with a reference, or is null.
  virtual Stack* current_stack() = 0;
  // The calling thread's Python frames, which need no recording: see record/caller.hpp.
  virtual u64 caller_hash() = 0;
  virtual std::string caller_frames() = 0;
  virtual void introduce(const Ledger& ledger, const Charge& charge) = 0;
  virtual void before_refusal() = 0;
};

// Where the pages that a host pool has committed lie.
enum Backing { HOST_PAGES, OTHER_PRIVATE, SHARED_PAGES, BACKINGS };

// The sums over the host places, which other processes may read.
struct HostFigures {
  std::atomic<u64> allocated, committed[BACKINGS];
  std::atomic<u64> spilled, spilled_in_pool;  // on files; the part at the pool's addresses
  std::atomic<u64> spilled_heads;  // the part of OTHER_PRIVATE that is known to be written
};

constexpr int MOST_JOBS = 4;  // one inside the other

struct Process {
  // Reading a thread-local in a shared library is a call, which the first spares most programs.
  std::atomic<bool> tags_in_use{false};
  std::atomic<int> stack_users{0};  // recordings and debugged places
  std::atomic<int> listeners{0};    // rings and channels
  Sink* sink = nullptr;             // set once, and there whenever those two are not 0
  std::atomic<Gate*> gate{nullptr};
  std::atomic<bool> is_interactive{false};  // it runs a notebook
  // One for each job, or else `own_figures`, and then null. They change under AllLocks.
  HostFigures* host_figures[MOST_JOBS + 1] = {&own_figures};
  u32 forks = 0;  // that it has made or come from, in a job. It changes under AllLocks.
  // The tags that are open in the calling thread's `contextvars` context.
  const TagSet* (*open_tags)() = []() -> const TagSet* { return nullptr; };

  alignas(64) HostFigures own_figures{};
  std::atomic<u32> tag_readers{0};  // threads that read names outside a lock. No tag is freed then.
  Mutex ledgers_mutex;              // guards the next two. Taken before any place's lock.
  Ledger* ledgers = nullptr;
  u32 ledgers_made = 0;
};

extern Process process;

// With a place's lock held. `change` may wrap round, to subtract.
inline void count_allocated_in_jobs(u64 change) {
  for (HostFigures** each = process.host_figures; *each; ++each) (*each)->allocated += change;
}

// What this thread's requests are charged to, in place of the tags that its context has open.
extern __thread const TagSet* thread_tags;

extern const TagSet NO_TAGS;  // to put there

inline const TagSet* current_tags() {
  if (!thread_tags) return process.open_tags();
  return thread_tags == &NO_TAGS ? nullptr : thread_tags;
}

}  // namespace dm
