// The page source of the shared place: segments of one anonymous file.
#pragma once

#include "attachment.hpp"

namespace dm {

// The files that this process has open, its own and others', by token.
inline auto& attachments = *new std::map<u64, std::shared_ptr<Attachment>>;

inline void start_collector();

// It opens its file for the first segment, and closes it with the last. It is never destroyed.
class SharedPages final : public PageSource {
 public:
  SharedPages() : PageSource(SYSTEM_PAGE, true) {
    commit_step = 256 * KiB;  // its pages cost memory as soon as they are committed
    releases_parts = false;
  }

  Pool* pool = nullptr;                  // set once, before its first use
  std::atomic<double> idle_seconds{-1};  // negative: never
  // 0, or the errno of the last failure to open or extend the file.
  std::atomic<int> failure{0};

  std::shared_ptr<Attachment> attachment() {
    SharingLock lock(sharing_mutex);
    return attachment_;
  }

  Segment reserve(u64 least, u64 wanted) override try {
    if (!has_room_for_pages(minus(least, GRANULE))) return {};  // before the cache goes for it
    Segment segment = open_segment(least, address_space_is_free() ? wanted : least);
    start_collector();
    return segment;
  } catch (const std::exception&) {
    return {};
  }

  // Other processes may have the segment mapped, so it is kept for the next `reserve`.
  bool release(const Segment& segment, Block*) override {
    std::shared_ptr<Attachment> last;
    SharingLock lock(sharing_mutex);
    if (auto found = segments_.find(segment.address); found != segments_.end())
      found->second.in_use = false, last = close_if_unused();
    return true;
  }

  bool commit(Range range) override {
    auto [from, offsets] = locate(range);
    if (!from || !has_room_for_pages(range.size())) return false;
    return populate(range) || from->file.allocate(offsets);
  }

  bool decommit(Range range) override {
    auto [from, offsets] = locate(range);
    return !from || from->file.punch(offsets) || SharedFile::punch_mapped(range);
  }

  void scrub(Range pages) override { reset_attributes(pages, false); }

  // Gives a new block its record, or else frees it.
  std::optional<u32> publish(Block* b, std::shared_ptr<Attachment>& in) {
    try {
      SharingLock lock(sharing_mutex);
      Range bytes{user_address(b), user_address(b) + b->use.charge.nbytes};
      Range extent = std::prev(segments_.upper_bound(bytes.from))->second.extent;
      in = attachment_;
      if (std::optional<u32> record = in->publish(b, offsets_of(bytes), extent)) return record;
    } catch (const std::bad_alloc&) {
    }
    free_block(b);
    return std::nullopt;
  }

  // For the collector: the cache shrinks by the same rules as the cpu place's.
  void watch_cache() {
    if (!watch_) {
      if (Lock lock; pool->ledger->purgeable < WORTH_WATCHING) return;
      watch_.emplace(*pool, idle_seconds, "");
    }
    if (!watch_->look()) watch_.reset(), pool->wakes_purger = false;
  }

  // In a forked child, under the lock: the file and its pages stay the parent's.
  void abandon() {
    pool->abandoned = true;
    attachment_.reset();
    segments_.clear();
  }

 private:
  struct Mapped {
    Range extent;
    bool in_use;
  };

  Segment open_segment(u64 least, u64 wanted) {
    std::shared_ptr<Attachment> last;
    SharingLock lock(sharing_mutex);
    for (auto& [address, each] : segments_)
      if (!each.in_use && each.extent.size() >= least)
        return each.in_use = true, Segment{address, each.extent.size()};
    if (!attachment_) {
      if (!(attachment_ = Attachment::create(this))) return failure = errno, Segment{};
      attachments[attachment_->table.token()] = attachment_;
    }
    for (u64 size : {wanted, least}) {
      Range extent = attachment_->file.extend(size);
      if (u64 address = extent.size() ? attachment_->file.map(extent) : 0) {
        segments_[address] = {extent, true};
        return {address, size};
      }
    }
    failure = errno, last = close_if_unused();
    return {};
  }

  // Gives the last reference, to be dropped outside the lock.
  std::shared_ptr<Attachment> close_if_unused() {
    for (auto& [address, each] : segments_)
      if (each.in_use) return nullptr;
    segments_.clear();
    attachments.erase(attachment_->table.token());
    return std::move(attachment_);
  }

  Range offsets_of(Range range) const {
    auto& [address, segment] = *std::prev(segments_.upper_bound(range.from));
    u64 offset = segment.extent.from + (range.from - address);
    return {offset, offset + range.size()};
  }

  std::pair<std::shared_ptr<Attachment>, Range> locate(Range range) {
    SharingLock lock(sharing_mutex);
    return {attachment_, attachment_ ? offsets_of(range) : Range{}};
  }

  // The sharing mutex guards these two.
  std::shared_ptr<Attachment> attachment_;
  std::map<u64, Mapped> segments_;  // by address
  std::optional<CacheWatch> watch_;
};

}  // namespace dm
