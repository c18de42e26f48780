// The text of an out-of-memory error. It is written here because the hooks run no Python.
#pragma once

#include "job_limit.hpp"

namespace dm {

inline std::string largest_tags(const Ledger& ledger) {
  ReadingTags reading;
  std::vector<Account> accounts = ledger.read_accounts();
  std::stable_sort(accounts.begin(), accounts.end(),
                   [](const Account& a, const Account& b) { return a.current > b.current; });
  std::string text;
  for (std::size_t i = 0; i < std::min<std::size_t>(5, accounts.size()); ++i)
    if (accounts[i].current)
      text += (i ? ", " : " Largest tags: ") + accounts[i].tag->name + " " +
              format_size(accounts[i].current);
  return text.empty() ? text : text + ".";
}

constexpr u64 LARGEST_TORCH_PADDING = 20 * MiB;  // of a segment, beyond its request

constexpr const char* COLLECTION_HINT =
    " If tensors or arrays are caught in reference cycles, gc.collect() may help.";

struct Refusal {
  std::string place, cause, tag, message;
  u64 requested = 0, allocated = 0, limit = UNLIMITED;  // the one that refused, or else the place's
};

// The calling thread's latest. It has no place until there has been one.
inline thread_local Refusal last_refusal;

// Counts and records a failure, and explains it. `device_free` is UNLIMITED when unknown, and
// `old` is a block that the request would have replaced. It takes the lock itself.
inline Refusal& refuse(Pool& pool, u64 nbytes, u64 device_free, const Block* old = nullptr,
                       bool hooked = false) {
  Ledger& ledger = *pool.ledger;
  Request r(pool, nbytes);
  bool known = device_free != UNLIMITED, over_limit;
  u64 free = known ? device_free : 0, allocated, cached, releasing, limit;
  const Tag* tag;
  {
    Lock lock;
    ++ledger.failures;
    emit(Action::OutOfMemory, pool, free, r.charge);
    Charge replaced = is(old, State::Live) ? old->use.charge : Charge{};
    over_limit = ledger.over_limit(r.charge, replaced);
    tag = pool.only_tracks ? nullptr : ledger.over_budget(r.charge, replaced);
    allocated = ledger.allocated.current, cached = ledger.cached(), limit = ledger.limit;
    releasing = ledger.releasing;
  }
  if (!interpreter.holds_lock()) census.ask(nullptr);  // a backward pass may end here
  Refusal& refusal = last_refusal = {ledger.name, "limit", "", "", nbytes, allocated, limit};
  JobInUse in_use;
  bool by_job = std::exchange(refused_by_job, false) && ledger.memory != Memory::Device;
  JobTable* job = by_job ? in_use.table() : nullptr;
  std::string why;
  if (over_limit) {
    why = "the limit. Free something, or raise it with memory.set_limit";
  } else if (tag) {
    why = "the limit of tag '" + tag->name + "', " + format_size(tag->limit);
    refusal.tag = tag->name, refusal.limit = tag->limit;
  } else if (job) {
    why = "the job's limit of " + format_size(refusal.limit = job->limit);
  } else if (ledger.caps_torch && free >= nbytes + LARGEST_TORCH_PADDING) {
    why = "the limit, to which torch holds the whole segments that it reserves";
  } else if (free < nbytes && minus(cached, releasing) + free >= nbytes) {
    refusal.cause = "fragmentation";
    why = "fragmentation. Enough is free, but it lies in pieces between live blocks";
  } else {
    refusal.cause = "device";
    why = "the device, which refused the request";
    if (known) why += " and has " + format_size(free) + " free";
  }
  refusal.message = ledger.name + " out of memory. Tried to allocate " + format_size(nbytes) +
                    " (" + std::to_string(nbytes) + " bytes) with " + format_size(allocated) +
                    " allocated, " + format_size(cached) + " cached and " +
                    (limit == UNLIMITED ? "no limit" : "a limit of " + format_size(limit)) +
                    ". Cause: " + why + "." + largest_tags(ledger);
  // Our own calls have collected by now. torch and NumPy allocate where no Python can run.
  if (hooked && allocated) refusal.message += COLLECTION_HINT;
  if (job && !over_limit && !tag) refusal.message += describe_job(*job);
  if (!tag && r.charge.tags) refusal.tag = r.charge.tags->tags.back()->name;
  return refusal;
}

}  // namespace dm
