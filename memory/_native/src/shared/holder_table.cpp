#include "shared/holder_table.hpp"

namespace dm {

bool HolderTable::create(u64 token) {
  if (!file_.extend(header_extent().size()).size() || !allocate_slots(FIRST) || !open())
    return false;
  header_->token = token;
  header_->open_slots = FIRST;
  return true;
}

bool HolderTable::open() {
  header_ = static_cast<Header*>(pointer(file_.map(header_extent())));
  return header_;
}

std::vector<Range> HolderTable::extents() const {
  std::vector<Range> found{header_extent()};
  for (u32 k = 0; k < CHUNKS && header_->chunks[k]; ++k) found.push_back(chunk_extent(k));
  return found;
}

Seat HolderTable::take_seat(int descriptor, bool as_owner) {
  for (u32 index = !as_owner; index < SEATS; ++index) {
    if (!SharedFile::lock(descriptor, index)) {
      if (errno != EAGAIN && errno != EACCES) return {};
      continue;
    }
    for (u32 used = 0; used <= index && !header_->seats.compare_exchange_weak(used, index + 1);) {
    }
    vacate(index, header_->epochs[index]);
    return {index, ++header_->epochs[index]};
  }
  errno = EUSERS;
  return Seat{};
}

void HolderTable::notice_departures(Seat own, u32 most) {
  for (u32 index = 0; index < std::min<u32>(most, header_->seats); ++index)
    if (u32 epoch = header_->epochs[index]; epoch % 2 && index != own.index)
      if (!file_.is_locked(index)) vacate(index, epoch);
}

bool HolderTable::add_record(Seat own) {
  u32 count = records(), k = chunk_of(count);
  if (k >= CHUNKS) return false;
  if (!header_->chunks[k]) header_->chunks[k] = file_.extend(Chunk::size(k)).from;
  if (!header_->chunks[k] || !map_records(count + 1, own)) return false;
  ++header_->records;
  return true;
}

bool HolderTable::map_records(u32 count, Seat own) {
  while (count && chunks_.size() <= chunk_of(count - 1)) {
    u32 k = chunks_.size();
    Range extent = chunk_extent(k);
    if (!file_.allocate({extent.from, extent.from + Chunk::row(k, 0)}) || !allocate_row(k, own))
      return false;
    u64 address = file_.map(extent);
    if (!address) return false;
    chunks_.push_back({address, k});
  }
  return true;
}

bool HolderTable::allocate_row(u32 k, Seat seat) const {
  u64 start = chunk_extent(k).from;
  return file_.allocate({start + Chunk::row(k, seat.index), start + Chunk::row(k, seat.index + 1)});
}

bool HolderTable::allocate_rows(Seat seat) const {
  return std::all_of(chunks_.begin(), chunks_.end(),
                     [&](const Chunk& chunk) { return allocate_row(chunk.k, seat); });
}

void HolderTable::publish(u32 r, Seat own, Range bytes, Range extent) {
  record(r).bytes = bytes;
  record(r).extent = extent;
  add(r, own, HOLD);
  record(r).state += u64{1} << 32;
}

bool HolderTable::claim(u32 r, u32 generation, Seat seat) {
  add(r, seat, HOLD);
  std::atomic<u64>& state = record(r).state;
  for (u64 seen = state; seen >> 32 == generation;)
    if (state.compare_exchange_weak(seen, u64{generation} << 32 | u32(seen + 1))) return true;
  release(r, seat);
  return false;
}

void HolderTable::release(u32 r, Seat seat) {
  subtract(r, seat, HOLD);
  marks(r / 64) |= u64{1} << r % 64;
  ++header_->releases;
}

bool HolderTable::has_more_than(u32 r, u64 most) const {
  for (u64 index = 0, sum = 0; index < header_->seats; ++index)
    if (u32 epoch = header_->epochs[index]; epoch % 2)
      if ((sum += counts(r, {u32(index), epoch})) > most) return true;
  return false;
}

bool HolderTable::retire(u32 r) {
  u64 seen = record(r).state;
  if (!(seen >> 32 & 1) || has_more_than(r, 0)) return false;
  return record(r).state.compare_exchange_strong(seen, ((seen >> 32) + 1) << 32);
}

void HolderTable::add(u32 r, Seat seat, u64 unit) {
  std::atomic<u64>& word = cell(r, seat);
  for (u64 seen = word, now; (now = counts_in(seen, seat)), (now & field(unit)) != field(unit);)
    if (word.compare_exchange_weak(seen, stamp(seat) | (now + unit))) return;
}

void HolderTable::subtract(u32 r, Seat seat, u64 unit) {
  std::atomic<u64>& word = cell(r, seat);
  for (u64 seen = word, now; (now = counts_in(seen, seat) & field(unit)) && now != field(unit);)
    if (word.compare_exchange_weak(seen, seen - unit)) return;
}

bool HolderTable::post(Ticket& ticket) {
  constexpr u32 LOOK_AT = 16;
  ticket.serial = ++header_->serials;
  for (u32 open = header_->open_slots;; open *= 2) {
    for (u32 i = 0; i < (open == SLOTS ? SLOTS : LOOK_AT); ++i) {
      ticket.slot = (ticket.serial + i) % open;
      u64 seen = header_->slots[ticket.slot];
      if (!is_unread(seen) && header_->slots[ticket.slot].compare_exchange_strong(seen, id(ticket)))
        return true;
    }
    if (open == SLOTS) {
      errno = EOVERFLOW;
      return false;
    }
    if (!allocate_slots(2 * open)) return false;
    raise_to(header_->open_slots, 2 * open);
  }
}

bool HolderTable::take_message(const Ticket& ticket) {
  u64 expected = id(ticket);
  return ticket.slot < header_->open_slots &&
         header_->slots[ticket.slot].compare_exchange_strong(expected, 0);
}

bool HolderTable::allocate_slots(u32 count) const {
  return file_.allocate({0, sizeof(Header) - (SLOTS - count) * sizeof(u64)});
}

void HolderTable::vacate(u32 index, u32 epoch) {
  if (epoch % 2 && header_->epochs[index].compare_exchange_strong(epoch, epoch + 1))
    ++header_->departures;
}

}  // namespace dm
