#include "shared/attachment.hpp"

#include "os/disk.hpp"

namespace dm {

std::mutex& sharing_mutex = *new std::mutex;

std::shared_ptr<Attachment> Attachment::create(SharedPages* owner, const std::string& folder) {
  int descriptor = folder.empty() ? SharedFile::create() : create_unnamed_file(folder);
  if (descriptor < 0) return nullptr;
  auto made = std::make_shared<Attachment>(descriptor);
  std::random_device random;
  if (!made->table.create(u64{random()} << 32 | random())) return nullptr;
  made->owner = owner;
  made->seat = made->take_seat(made->lock(), true);
  return made->seat.epoch ? made : nullptr;
}

std::shared_ptr<Attachment> Attachment::join(int lent_descriptor, u64 token) {
  int descriptor = SharedFile::reopen(lent_descriptor);
  if (descriptor < 0) return nullptr;
  auto made = std::make_shared<Attachment>(descriptor);
  if (u64 found = 0; pread(descriptor, &found, sizeof found, 0) < 0 || found != token) {
    errno = ESTALE;
    return nullptr;
  }
  if (made->table.open()) made->seat = made->take_seat(made->lock(), false);
  return made->seat.epoch ? made : nullptr;
}

std::optional<u32> Attachment::publish(Block* b, Range bytes, Range extent) {
  if (spare_records_.empty()) {
    if (!table.add_record(seat) || !map_records()) return std::nullopt;
    spare_records_.push_back(table.records() - 1);
  }
  u32 r = spare_records_.back();
  spare_records_.pop_back();
  table.publish(r, seat, bytes, extent);
  locals_[r] = {1, b};
  ++held_records_;
  return r;
}

std::optional<Ticket> Attachment::send(u32 r) {
  Ticket ticket{table.token(), r, table.generation(r), seat.index, seat.epoch, 0, 0};
  if (!table.post(ticket)) return std::nullopt;
  table.add(r, seat, HolderTable::MESSAGE);
  unread_from_ = std::min(unread_from_, r);
  return ticket;
}

bool Attachment::is_current(const Ticket& ticket) const {
  return ticket.record < locals_.size() && table.generation(ticket.record) == ticket.generation;
}

Range Attachment::receive(const Ticket& ticket) {
  u32 r = ticket.record;
  if (!map_records()) return {};
  if (!is_current(ticket) || ticket.seat >= HolderTable::SEATS) {
    errno = ESTALE;
    return Range{};
  }
  bool is_held = locals_[r].holds;
  if (!is_held && !table.claim(r, ticket.generation, seat)) {
    errno = ESTALE;
    return Range{};
  }
  const HolderTable::Record& record = table.record(r);
  u64 segment = file.map(record.extent);
  bool is_message = ticket.slot != Ticket::NO_MESSAGE;
  if (!segment || (is_message && !table.take_message(ticket))) {
    if (!is_held) table.release(r, seat);
    if (segment) errno = ESTALE;
    return {};
  }
  if (is_message) table.subtract(r, {ticket.seat, ticket.epoch}, HolderTable::MESSAGE);
  ++locals_[r].holds;
  held_records_ += !is_held;
  u64 address = segment + (record.bytes.from - record.extent.from);
  return {address, address + record.bytes.size()};
}

Block* Attachment::let_go(u32 r) {
  if (--locals_[r].holds) return nullptr;
  if (!--held_records_) unheld_since_ = seconds_now();
  if (!owner) {
    table.release(r, seat);
    return std::exchange(locals_[r].block, nullptr);
  }
  table.subtract(r, seat, HolderTable::HOLD);
  return table.retire(r) ? recycle(r) : nullptr;
}

bool Attachment::has_unread_messages() {
  while (unread_from_ < locals_.size() && !table.has_unread_messages(unread_from_, seat))
    ++unread_from_;
  return unread_from_ < locals_.size();
}

bool Attachment::is_needed() {
  bool is_active = table.has_owner() && seconds_now() - unheld_since_ < 10;
  return owner || held_records_ || is_active || has_unread_messages();
}

void Attachment::before_fork() {
  if (!held_records_) return;
  child_seat_ = take_seat(other_lock(), false);
  if (child_seat_.epoch && !table.allocate_rows(child_seat_)) other_lock().release();
  if (!other_lock()) child_seat_ = seat;
  (other_lock() ? other_lock() : lock()).lend(true);
  for (u32 r = 0; r < locals_.size(); ++r)
    if (locals_[r].holds) table.claim(r, table.generation(r), child_seat_);
}

void Attachment::after_fork_in_parent() {
  if (held_records_ && !other_lock()) lock().lend(false);
  other_lock().release();
}

void Attachment::after_fork_in_child(std::vector<Block*>& unheld) {
  if (other_lock() || !held_records_) {
    lock().forget();
    own_lock_ = !own_lock_;
  }
  lock().lend(false);
  if (held_records_) seat = child_seat_;
  unread_from_ = ~u32{0};
  punching_ = 0;
  sends |= owner != nullptr;
  if (!std::exchange(owner, nullptr)) return;
  for (Local& local : locals_)
    if (!local.holds && local.block) unheld.push_back(std::exchange(local.block, nullptr));
}

void Attachment::collect(bool ask_for_departures) {
  bool all, is_owner;
  u32 count;
  {
    SharingLock lock(sharing_mutex);
    is_owner = owner;
    if (ask_for_departures)
      table.notice_departures(seat, is_owner || !table.has_owner() ? HolderTable::SEATS : 1);
    if (!is_owner && (table.has_owner() || !is_needed())) return;
    u32 departures = table.departures(), releases = table.releases();
    all = departures != seen_departures_ || !(is_owner || has_punched_);
    if ((!all && releases == seen_releases_) || !map_records()) return;
    seen_departures_ = departures;
    seen_releases_ = releases;
    count = locals_.size();
    has_punched_ = !is_owner;
    punching_ += !is_owner;
  }
  std::vector<Block*> freed;
  for (u32 first = 0; first < count; first += STEP) retire_some(first, all, freed);
  for (Block* b : freed) free_block(b);
  // The search takes time for each record, so it waits until it has something to gain.
  if (is_owner) return;
  if (all || retired_bytes_ >= 16 * u64{count}) punch_gaps(count);
  SharingLock lock(sharing_mutex);
  --punching_;
  close_if_unneeded();
}

Seat Attachment::take_seat(SeatLock& kept, bool as_owner) {
  int descriptor = SharedFile::reopen(file.descriptor());
  if (descriptor < 0) return {};
  Seat taken = table.take_seat(descriptor, as_owner);
  if (taken.epoch) return kept.keep(descriptor) ? taken : Seat{};
  int error = errno;
  close(descriptor);
  errno = error;
  return {};
}

void Attachment::close_if_unneeded() {
  if (!owner && !sends && has_punched_ && !punching_) file.replace_descriptor(-1);
}

bool Attachment::map_records() {
  u32 count = table.records();
  if (!table.map_records(count, seat)) return false;
  locals_.resize(count);
  return true;
}

Block* Attachment::recycle(u32 r) {
  spare_records_.push_back(r);
  return std::exchange(locals_[r].block, nullptr);
}

void Attachment::retire_some(u32 first, bool all, std::vector<Block*>& freed) {
  SharingLock lock(sharing_mutex);
  u32 end = std::min<u64>(first + STEP, locals_.size());
  for (u32 word = first / 64; 64 * word < end; ++word) {
    for (u64 bits = table.take_marks(word) | -u64{all}; bits; bits &= bits - 1) {
      u32 r = 64 * word + __builtin_ctzll(bits);
      if (r >= end || locals_[r].holds || !table.retire(r)) continue;
      if (owner)
        freed.push_back(recycle(r));
      else
        retired_bytes_ += table.record(r).bytes.size();
    }
  }
}

void Attachment::punch_gaps(u32 count) {
  std::vector<Range> kept = table.extents();
  retired_bytes_ = 0;
  for (u32 first = 0; first < count; first += STEP) {
    SharingLock lock(sharing_mutex);
    for (u32 r = first; r < std::min(first + STEP, count); ++r)
      if (table.is_in_use(r)) kept.push_back(table.record(r).bytes);
  }
  std::map<u64, Range> mappings;
  {
    SharingLock lock(sharing_mutex);
    mappings = file.mappings();
  }
  kept.push_back({file.size() ? file.size() : UNLIMITED / 2, UNLIMITED});
  std::sort(kept.begin(), kept.end(), [](Range a, Range b) { return a.from < b.from; });
  for (u64 i = 1; i < kept.size(); ++i) {
    Range gap{kept[i - 1].to, kept[i].from};
    if (file.punch(gap)) continue;  // otherwise our own mappings are the way
    for (auto [offset, at] : mappings) {
      Range part{std::max(gap.from, offset), std::min(gap.to, offset + at.size())};
      if (part.size() &&
          !file.punch_mapped({part.from - offset + at.from, part.to - offset + at.from}))
        report_failure("fallocate", "freed shared memory stays until its last block has gone");
    }
  }
}

}  // namespace dm
