#include "pool/refusal.hpp"

namespace dm {

struct ReadingTags {
  ReadingTags() { ++process.tag_readers; }
  ~ReadingTags() { --process.tag_readers; }
};

std::string largest_tags(Ledger& ledger) {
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

Refusal& last_refusal() {
  static thread_local Refusal last;
  return last;
}

Refusal& refuse(Pool& pool, u64 nbytes, u64 device_free, const Block* old, Refused what) {
  Ledger& ledger = *pool.ledger;
  Request r(pool, nbytes);
  bool known = device_free != UNLIMITED, over_limit;
  u64 free = known ? device_free : 0, allocated, cached, releasing, limit, budget = 0, rounding;
  const Tag* tag;
  {
    Lock lock(pool);
    Charge replaced = counted_charge(old);
    if (what != Refused::NotYet) {
      ++ledger.failures;
      // To a trace, a block that was to grow has asked for the difference.
      Charge more{minus(nbytes, replaced.nbytes), r.charge.tags, r.charge.stack};
      emit(lock, Action::Refusal, pool, free, more);
    }
    over_limit = ledger.over_limit(r.charge, replaced);
    tag = pool.only_tracks ? nullptr : ledger.over_budget(r.charge, replaced);
    if (tag) budget = ledger.accounts[tag].limit(tag);
    allocated = ledger.allocated.current;
    rounding = ledger.rounding;
    cached = ledger.cached();
    limit = ledger.limit;
    releasing = ledger.releasing + ledger.purgeable;  // which lies between no blocks
  }
  if (process.sink && what != Refused::NotYet) process.sink->before_refusal();
  Refusal& refusal = last_refusal() = {ledger.name, "limit", "", "", nbytes, allocated, limit};
  Gate* gate = process.gate;
  u64 job_limit = 0;
  std::string job_details;
  bool job = gate && gate->explain(job_limit, job_details) && ledger.is_ram();
  std::string why;
  RefusalCause cause = RefusalCause::Limit;
  if (over_limit) {
    why = "the limit. Free something, or raise it with memory.set_limit";
  } else if (tag) {
    why = "the limit of tag '" + tag->name + "', " + format_size(budget);
    cause = RefusalCause::TagLimit;
    refusal.tag = tag->name;
    refusal.limit = budget;
  } else if (job) {
    cause = RefusalCause::JobLimit;
    why = "the job's limit of " + format_size(refusal.limit = job_limit);
  } else if (ledger.caps_torch && free >= nbytes + LARGEST_TORCH_PADDING) {
    why = "the limit, to which torch holds the whole segments that it reserves";
  } else if (free < nbytes && minus(cached, releasing) + free >= nbytes) {
    cause = RefusalCause::Fragmentation;
    refusal.cause = "fragmentation";
    why = "fragmentation. Enough is free, but it lies in pieces between live blocks";
  } else {
    cause = RefusalCause::Device;
    refusal.cause = "device";
    why = "the device, which refused the request";
    if (known) why += " and has " + format_size(free) + " free";
  }
  if (what != Refused::NotYet && is_recording()) {
    Lock lock(pool);
    u64 level = refusal.limit == UNLIMITED ? 0 : refusal.limit;
    emit(lock, Action::Cause, pool, level, {u64(cause), nullptr, nullptr});
  }
  refusal.message = ledger.name + " out of memory. Tried to allocate " + format_size(nbytes) +
                    " (" + std::to_string(nbytes) + " bytes) with " + format_size(allocated) +
                    " allocated, " + format_size(cached) + " cached and " +
                    (limit == UNLIMITED ? "no limit" : "a limit of " + format_size(limit)) +
                    ". Cause: " + why + "." + largest_tags(ledger);
  if (rounding && (over_limit || tag))
    refusal.message +=
        " Buffers take " + format_size(rounding) + " more in whole pages, which counts.";
  if (allocated && process.is_interactive) refusal.message += TRACEBACK_HINT;
  // Our own calls have collected by now. torch and NumPy allocate where no Python can run.
  if (what == Refused::HookedCall && allocated && !process.is_interactive)
    refusal.message += COLLECTION_HINT;
  if (job && !over_limit && !tag) refusal.message += job_details;
  if (!tag && r.charge.tags) refusal.tag = r.charge.tags->tags.back()->name;
  return refusal;
}

}  // namespace dm
