#include "hooks/tracker.hpp"

namespace dm {

__thread int own_depth = 0;

AtomicCount own_total;

void begin_own_allocation() {
  ++own_depth;
  own_total = own_total + 1;
}

void end_own_allocation() {
  --own_depth;
  own_total = own_total - 1;
}

void Tracker::start() {
  seeding_ = true;
  if (process.sink) process.sink->introduce(ledger, {});
  Lock lock(ledger);
  on_ = true;
}

void Tracker::seed(u64 address, u64 nbytes, u64 stream) {
  std::lock_guard<std::mutex> held(seeding_mutex_);
  if (!reported_.count(address)) add(pool_of(stream), address, {nbytes, nullptr, nullptr});
}

void Tracker::finish_seeding() {
  std::lock_guard<std::mutex> held(seeding_mutex_);
  seeding_ = false;
  reported_ = {};
}

void Tracker::stop() {
  Lock lock(ledger);
  on_ = false;
  for (u64 bucket = 0, work = 1; bucket < BUCKETS && count_; ++work) {
    if (buckets_[bucket])
      remove(lock, &buckets_[bucket]);
    else
      ++bucket;
    if (work % 256 == 0) lock.let_others_in();
  }
}

DM_FAST_PATH void Tracker::note_allocation(u64 address, u64 nbytes, u64 stream) {
  if (seeding_) note_reported(address);
  if (own_total && is_in_own_allocation()) return;
  Pool& pool = pool_of(stream);
  Request r(pool, nbytes);
  add(pool, address, r.charge);
}

DM_FAST_PATH void Tracker::note_free(u64 address) {
  if (seeding_) note_reported(address);
  Lock lock(ledger);
  Block** link = &bucket_of(address);
  while (*link && (*link)->address != address) link = &next_of(*link);
  if (*link) remove(lock, link);
}

Pool& Tracker::pool_of(u64 stream) {
  StreamPool* found = recent_.load(std::memory_order_acquire);
  return found && found->pool.label == stream ? found->pool : find_pool(stream);
}

DM_SLOW_PATH Pool& Tracker::find_pool(u64 stream) {
  StreamPool* found;
  for (found = pools_; found && found->pool.label != stream;) found = found->next;
  if (!found) {
    found = new StreamPool;
    found->pool.ledger = &ledger;
    found->pool.label = stream;
    found->pool.only_tracks = true;
    found->next = pools_;
    while (!pools_.compare_exchange_weak(found->next, found)) continue;
  }
  recent_.store(found, std::memory_order_release);
  return found->pool;
}

void Tracker::add(Pool& pool, u64 address, const Charge& charge) {
  LockWithNodes lock(ledger);
  if (!lock || !on_) return;
  Block*& first = bucket_of(address);
  Block* b = add_segment(lock, pool, {address, charge.nbytes, first}, LARGE);
  first = b;
  count_pages(lock, b, true);
  make_live(lock, b, charge);
  ledger.tracked = ledger.tracked + 1;
  ++count_;
}

void Tracker::remove(Lock& lock, Block** link) {
  Block* b = std::exchange(*link, next_of(*link));
  end_use(lock, b);
  count_pages(lock, b, false);
  remove_segment(lock, b);
  --count_;
}

DM_SLOW_PATH void Tracker::note_reported(u64 address) {
  std::lock_guard<std::mutex> held(seeding_mutex_);
  if (seeding_) reported_.insert(address);
}

std::atomic<Tracker*> trackers[256];

std::atomic<void (*)(const void*)> hand_on_tags{nullptr};

__thread bool has_own_tags = false;

__thread const TagSet* handed_on = nullptr;

void share_tags(const TagSet* tags) {
  has_own_tags |= tags != nullptr;
  auto hand_on = hand_on_tags.load();
  if (!hand_on || tags == handed_on) return;
  if (tags) ++tags->references;
  hand_on(handed_on = tags);
}

LentTags::LentTags(const void* (*find)()) {
  if (!DM_OBSERVED(process.tags_in_use.load(std::memory_order_relaxed)) || thread_tags) return;
  share_tags(process.open_tags());
  if (!has_own_tags) lent_ = thread_tags = static_cast<const TagSet*>(find());
}

LentTags::~LentTags() {
  if (lent_) thread_tags = nullptr;
}

// Our part of torch's error, or null if we know no more than torch does.
static const char* explain_tracked_refusal(int device, u64 nbytes, u64 device_free, u64 stream) {
  Tracker* tracker = trackers[device];
  if (!tracker || is_in_own_allocation()) return nullptr;
  const Refusal& refusal = refuse(tracker->pool_of(stream), nbytes, device_free);
  if (refusal.cause != "limit" && largest_tags(tracker->ledger).empty()) return nullptr;
  std::snprintf(hook_failure, sizeof hook_failure, "%s", refusal.message.c_str());
  return hook_failure;
}

const dm_tracker_api tracker_api = {
    [](int device, uint64_t address, uint64_t nbytes, uint64_t stream, const void* (*tags)()) {
      if (Tracker* tracker = trackers[device]) {
        LentTags lent(tags);
        tracker->note_allocation(address, nbytes, stream);
      }
    },
    [](int device, uint64_t address) {
      if (Tracker* tracker = trackers[device]) tracker->note_free(address);
    },
    explain_tracked_refusal,
    [](void* tags) {
      if (tags) --static_cast<TagSet*>(tags)->references;
    },
};

}  // namespace dm
