// Which processes hold which blocks of a shared file. The table lies in the file itself.
//
// A process takes a *seat* by locking a byte of the file. Each block has a *record*, and each pair
// of seat and record has a *cell* that counts the seat's holds and its unread messages. A cell
// counts only while its seat is locked, so a killed process holds nothing. Every change is one
// atomic write, and no process ever waits for another.
//
// The file's owner has seat 0, and alone makes records. The caller keeps its own threads out.
#pragma once

#include <atomic>
#include <vector>

#include "shared_file.hpp"

namespace dm {

// The epoch is odd while the seat is taken, and tells one occupant's cells from the next one's.
struct Seat {
  u32 index = 0, epoch = 0;
};

// What a message says about its block.
struct Ticket {
  u64 token;  // the file's
  u32 record, generation, seat, epoch;
  u32 slot, serial;  // see `post`
};

class HolderTable {
 public:
  static constexpr u32 SEATS = 1024;
  static constexpr u64 HOLD = 1, MESSAGE = 1 << 16;  // the units of a cell's two counts

  struct Record {
    // Its generation, odd while it is in use, above a count of claims. A holder adds to its cell
    // and then to this count, so a search for holders that it overtakes cannot retire the record.
    std::atomic<u64> state;
    Range bytes, extent;  // offsets: the block's, and those of the segment that it lies in
  };

  explicit HolderTable(SharedFile& file) : file_(file) {}

  bool create(u64 token) {
    if (!file_.extend(header_extent().size()).size() || !allocate_slots(FIRST) || !open())
      return false;
    header_->token = token, header_->open_slots = FIRST;
    return true;
  }

  bool open() {
    header_ = static_cast<Header*>(pointer(file_.map(header_extent())));
    return header_;
  }

  u64 token() const { return header_->token; }
  // These two grow when a record may have lost its last holder: a marked one, or any.
  u32 releases() const { return header_->releases; }
  u32 departures() const { return header_->departures; }
  bool has_owner() const { return header_->epochs[0] % 2; }

  // The parts of the file that the table itself takes.
  std::vector<Range> extents() const {
    std::vector<Range> found{header_extent()};
    for (u32 k = 0; k < CHUNKS && header_->chunks[k]; ++k) found.push_back(chunk_extent(k));
    return found;
  }

  // Seats.

  // An epoch of 0 if there is none to be had.
  Seat take_seat(int descriptor, bool as_owner) {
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
    return errno = EUSERS, Seat{};
  }

  // Looks for processes that have gone, among the first `most` seats.
  void notice_departures(Seat own, u32 most = SEATS) {
    for (u32 index = 0; index < std::min<u32>(most, header_->seats); ++index)
      if (u32 epoch = header_->epochs[index]; epoch % 2 && index != own.index)
        if (!file_.is_locked(index)) vacate(index, epoch);
  }

  // Records.

  u32 records() const { return header_->records; }

  // For the owner: one more, whose number is the former count.
  bool add_record(Seat own) {
    u32 count = records(), k = chunk_of(count);
    if (k >= CHUNKS) return false;
    if (!header_->chunks[k]) header_->chunks[k] = file_.extend(Chunk::size(k)).from;
    if (!header_->chunks[k] || !map_records(count + 1, own)) return false;
    ++header_->records;
    return true;
  }

  // It must come before any other use of the first `count` records.
  bool map_records(u32 count, Seat own) {
    while (count && chunks_.size() <= chunk_of(count - 1)) {
      u32 k = chunks_.size();
      Range extent = chunk_extent(k);
      u64 row = Chunk::row(k, own.index), row_end = Chunk::row(k, own.index + 1);
      if (!file_.allocate({extent.from, extent.from + Chunk::row(k, 0)}) ||
          !file_.allocate({extent.from + row, extent.from + row_end}))
        return false;
      u64 address = file_.map(extent);
      if (!address) return false;
      chunks_.push_back({address, k});
    }
    return true;
  }

  Record& record(u32 r) const { return chunks_[chunk_of(r)].record(r); }
  u32 generation(u32 r) const { return record(r).state >> 32; }
  bool is_in_use(u32 r) const { return generation(r) % 2; }

  // For the owner, which then holds it.
  void publish(u32 r, Seat own, Range bytes, Range extent) {
    record(r).bytes = bytes, record(r).extent = extent;
    add(r, own, HOLD);
    record(r).state += u64{1} << 32;
  }

  // False if the record has been retired since it had this generation.
  bool claim(u32 r, u32 generation, Seat seat) {
    add(r, seat, HOLD);
    std::atomic<u64>& state = record(r).state;
    for (u64 seen = state; seen >> 32 == generation;)
      if (state.compare_exchange_weak(seen, u64{generation} << 32 | u32(seen + 1))) return true;
    release(r, seat);
    return false;
  }

  void release(u32 r, Seat seat) {
    subtract(r, seat, HOLD);
    marks(r / 64) |= u64{1} << r % 64;
    ++header_->releases;
  }

  // Which of the records from 64 times `word` have been released since the last call.
  u64 take_marks(u32 word) { return marks(word) ? marks(word).exchange(0) : 0; }

  // Whether the counts of all seats come to more than `most`.
  bool has_more_than(u32 r, u64 most) const {
    for (u64 index = 0, sum = 0; index < header_->seats; ++index)
      if (u32 epoch = header_->epochs[index]; epoch % 2)
        if ((sum += counts(r, {u32(index), epoch})) > most) return true;
    return false;
  }

  // Ends the record's use if nothing holds it. It is true for one caller at most.
  bool retire(u32 r) {
    u64 seen = record(r).state;
    if (!(seen >> 32 & 1) || has_more_than(r, 0)) return false;
    return record(r).state.compare_exchange_strong(seen, ((seen >> 32) + 1) << 32);
  }

  // Cells. A count that reaches its largest value stays there, and the block is never reused.

  void add(u32 r, Seat seat, u64 unit) {
    std::atomic<u64>& word = cell(r, seat);
    for (u64 seen = word, now; (now = counts_in(seen, seat)), (now & field(unit)) != field(unit);)
      if (word.compare_exchange_weak(seen, stamp(seat) | (now + unit))) return;
  }

  void subtract(u32 r, Seat seat, u64 unit) {
    std::atomic<u64>& word = cell(r, seat);
    for (u64 seen = word, now; (now = counts_in(seen, seat) & field(unit)) && now != field(unit);)
      if (word.compare_exchange_weak(seen, seen - unit)) return;
  }

  // Messages. Each has a slot until it is read, so that reading it again takes no other's count.

  // Fills in the ticket's slot and serial. False if there are too many.
  bool post(Ticket& ticket) {
    constexpr u32 LOOK_AT = 16;
    ticket.serial = ++header_->serials;
    for (u32 open = header_->open_slots;; open *= 2) {
      for (u32 i = 0; i < (open == SLOTS ? SLOTS : LOOK_AT); ++i) {
        ticket.slot = (ticket.serial + i) % open;
        u64 seen = header_->slots[ticket.slot];
        if (!is_unread(seen) &&
            header_->slots[ticket.slot].compare_exchange_strong(seen, id(ticket)))
          return true;
      }
      if (open == SLOTS) return errno = EOVERFLOW, false;
      if (!allocate_slots(2 * open)) return false;
      raise_to(header_->open_slots, 2 * open);
    }
  }

  // True for its first reader alone.
  bool take_message(const Ticket& ticket) {
    u64 expected = id(ticket);
    return ticket.slot < header_->open_slots &&
           header_->slots[ticket.slot].compare_exchange_strong(expected, 0);
  }

  bool has_unread_messages(u32 r, Seat seat) const { return counts(r, seat) & field(MESSAGE); }

 private:
  static constexpr u32 CHUNKS = 20, FIRST = 512, SLOTS = 1 << 18;
  static constexpr u32 EPOCH_MASK = (1 << 22) - 1;   // what a slot has of it
  static constexpr u64 COUNTS = (u64{1} << 40) - 1;  // a cell's low bits; the epoch is above

  struct Header {
    u64 token;
    std::atomic<u32> records, seats, releases, departures;  // `seats`: the most ever taken
    std::atomic<u64> chunks[CHUNKS];                        // their offsets
    std::atomic<u32> epochs[SEATS];
    std::atomic<u32> serials, open_slots;  // only the open ones have pages
    std::atomic<u64> slots[SLOTS];
  };

  bool allocate_slots(u32 count) const {
    return file_.allocate({0, sizeof(Header) - (SLOTS - count) * sizeof(u64)});
  }

  static u64 id(const Ticket& ticket) {
    return u64{ticket.seat} << 54 | u64{ticket.epoch & EPOCH_MASK} << 32 | ticket.serial;
  }

  // A message ends with its sender.
  bool is_unread(u64 id) const {
    return id && (header_->epochs[id >> 54] & EPOCH_MASK) == (id >> 32 & EPOCH_MASK);
  }

  // Records, their marks, and a row of cells for each seat. Only rows in use have pages.
  struct Chunk {
    u64 address;
    u32 k;  // it has FIRST << k records

    static u64 length(u32 k) { return u64{FIRST} << k; }
    static u64 row(u32 k, u32 seat) {
      return round_up(length(k) * (sizeof(Record) + 1), 4 * KiB) + seat * length(k) * sizeof(u64);
    }
    static u64 size(u32 k) { return round_up(row(k, SEATS), SYSTEM_PAGE); }

    u64 position(u32 r) const { return r + FIRST - length(k); }
    Record& record(u32 r) const { return static_cast<Record*>(pointer(address))[position(r)]; }
    std::atomic<u64>* words(u64 offset) const {
      return static_cast<std::atomic<u64>*>(pointer(address + offset));
    }
  };

  static u32 chunk_of(u32 r) { return 31 - __builtin_clz(r / FIRST + 1); }
  static Range header_extent() { return {0, round_up(sizeof(Header), SYSTEM_PAGE)}; }
  Range chunk_extent(u32 k) const {
    return {header_->chunks[k], header_->chunks[k] + Chunk::size(k)};
  }

  std::atomic<u64>& marks(u32 word) const {
    const Chunk& chunk = chunks_[chunk_of(64 * word)];
    return chunk.words(Chunk::length(chunk.k) * sizeof(Record))[chunk.position(64 * word) / 64];
  }

  std::atomic<u64>& cell(u32 r, Seat seat) const {
    const Chunk& chunk = chunks_[chunk_of(r)];
    return chunk.words(Chunk::row(chunk.k, seat.index))[chunk.position(r)];
  }

  static u64 field(u64 unit) { return unit == HOLD ? MESSAGE - 1 : COUNTS - (MESSAGE - 1); }
  static u64 stamp(Seat seat) { return u64{seat.epoch} << 40; }
  static u64 counts_in(u64 word, Seat seat) {
    return (word & ~COUNTS) == stamp(seat) ? word & COUNTS : 0;
  }
  u64 counts(u32 r, Seat seat) const { return counts_in(cell(r, seat), seat); }

  void vacate(u32 index, u32 epoch) {
    if (epoch % 2 && header_->epochs[index].compare_exchange_strong(epoch, epoch + 1))
      ++header_->departures;
  }

  SharedFile& file_;
  Header* header_ = nullptr;
  std::vector<Chunk> chunks_;
};

}  // namespace dm
