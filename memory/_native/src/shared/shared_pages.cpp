#include "shared/shared_pages.hpp"

#include "os/disk.hpp"

namespace dm {

Attachments& attachments = *new Attachments;

SharedPages::SharedPages(const std::string& folder)
    : PageSource(folder.empty() ? SYSTEM_PAGE : GRANULE, true), folder(folder) {
  commit_step = std::max(256 * KiB, page_size);  // its pages cost memory once they are committed
  releases_parts = false;
}

std::shared_ptr<Attachment> SharedPages::attachment() {
  SharingLock lock(sharing_mutex);
  return attachment_;
}

Segment SharedPages::reserve(u64 least, u64 wanted) try {
  // This comes before the cache goes for it.
  if (folder.empty() ? !has_room_for_pages(minus(least, GRANULE)) : disk_room(folder) < least)
    return {};
  Segment segment = open_segment(least, address_space_is_free() ? wanted : least);
  start_collector();
  return segment;
} catch (const std::exception&) {
  return {};
}

bool SharedPages::release(const Segment& segment, Block*) {
  std::shared_ptr<Attachment> last;
  SharingLock lock(sharing_mutex);
  if (auto found = segments_.find(segment.address); found != segments_.end()) {
    found->second.in_use = false;
    last = close_if_unused();
  }
  return true;
}

bool SharedPages::commit(Range range) {
  auto [from, offsets] = locate(range);
  if (from && !folder.empty()) return reserve_on_disk(from->file.descriptor(), offsets);
  if (!from || !has_room_for_pages(range.size())) return false;
  return populate(range) || from->file.allocate(offsets);
}

bool SharedPages::decommit(Range range) {
  auto [from, offsets] = locate(range);
  return !from || from->file.punch(offsets) || from->file.punch_mapped(range);
}

std::optional<u32> SharedPages::publish(Block* b, std::shared_ptr<Attachment>& in) {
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

void SharedPages::watch_cache() {
  if (!watch_) {
    if (Lock lock(*pool); pool->ledger->purgeable < WORTH_WATCHING) return;
    watch_.emplace(*pool, idle_seconds, "");
  }
  if (!watch_->look()) {
    watch_.reset();
    pool->wakes_purger = false;
  }
}

void SharedPages::abandon() {
  pool->abandoned = true;
  attachment_.reset();
  segments_.clear();
}

Segment SharedPages::open_segment(u64 least, u64 wanted) {
  std::shared_ptr<Attachment> last;
  SharingLock lock(sharing_mutex);
  for (auto& [address, each] : segments_)
    if (!each.in_use && each.extent.size() >= least) {
      each.in_use = true;
      return Segment{address, each.extent.size()};
    }
  if (!attachment_) {
    if (!(attachment_ = Attachment::create(this, folder))) {
      failure = errno;
      return Segment{};
    }
    attachments[attachment_->table.token()] = attachment_;
  }
  for (u64 size : {wanted, least}) {
    Range extent = attachment_->file.extend(size);
    if (u64 address = extent.size() ? attachment_->file.map(extent) : 0) {
      segments_[address] = {extent, true};
      return {address, size};
    }
  }
  failure = errno;
  last = close_if_unused();
  return {};
}

std::shared_ptr<Attachment> SharedPages::close_if_unused() {
  for (auto& [address, each] : segments_)
    if (each.in_use) return nullptr;
  segments_.clear();
  attachments.erase(attachment_->table.token());
  return std::move(attachment_);
}

Range SharedPages::offsets_of(Range range) const {
  auto& [address, segment] = *std::prev(segments_.upper_bound(range.from));
  u64 offset = segment.extent.from + (range.from - address);
  return {offset, offset + range.size()};
}

std::pair<std::shared_ptr<Attachment>, Range> SharedPages::locate(Range range) {
  SharingLock lock(sharing_mutex);
  return {attachment_, attachment_ ? offsets_of(range) : Range{}};
}

}  // namespace dm
