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

#include "os/shared_file.hpp"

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

  // Such a ticket holds nothing, and serves any number of readers while someone else holds the
  // block.
  static constexpr u32 NO_MESSAGE = ~u32{0};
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

  bool create(u64 token);
  bool open();

  u64 token() const { return header_->token; }
  // These two grow when a record may have lost its last holder: a marked one, or any.
  u32 releases() const { return header_->releases; }
  u32 departures() const { return header_->departures; }
  bool has_owner() const { return header_->epochs[0] % 2; }

  // The parts of the file that the table itself takes.
  std::vector<Range> extents() const;

  // Seats.

  // An epoch of 0 if there is none to be had.
  Seat take_seat(int descriptor, bool as_owner);

  // Looks for processes that have gone, among the first `most` seats.
  void notice_departures(Seat own, u32 most = SEATS);

  // Records.

  u32 records() const { return header_->records; }

  // For the owner: one more, whose number is the former count.
  bool add_record(Seat own);

  // It must come before any other use of the first `count` records.
  bool map_records(u32 count, Seat own);

  // For a seat that a fork is about to have: its cells for the records that are mapped.
  bool allocate_rows(Seat seat) const;

  Record& record(u32 r) const { return chunks_[chunk_of(r)].record(r); }
  u32 generation(u32 r) const { return record(r).state >> 32; }
  bool is_in_use(u32 r) const { return generation(r) % 2; }

  // For the owner, which then holds it.
  void publish(u32 r, Seat own, Range bytes, Range extent);

  // False if the record has been retired since it had this generation.
  bool claim(u32 r, u32 generation, Seat seat);
  void release(u32 r, Seat seat);

  // Which of the records from 64 times `word` have been released since the last call.
  u64 take_marks(u32 word) { return marks(word) ? marks(word).exchange(0) : 0; }

  // Whether the counts of all seats come to more than `most`.
  bool has_more_than(u32 r, u64 most) const;

  // Ends the record's use if nothing holds it. It is true for one caller at most.
  bool retire(u32 r);

  // Cells. A count that reaches its largest value stays there, and the block is never reused.

  void add(u32 r, Seat seat, u64 unit);
  void subtract(u32 r, Seat seat, u64 unit);

  // Messages. Each has a slot until it is read, so that reading it again takes no other's count.

  // Fills in the ticket's slot and serial. False if there are too many.
  bool post(Ticket& ticket);

  // True for its first reader alone.
  bool take_message(const Ticket& ticket);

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

  bool allocate_slots(u32 count) const;
  bool allocate_row(u32 k, Seat seat) const;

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

  void vacate(u32 index, u32 epoch);

  SharedFile& file_;
  Header* header_ = nullptr;
  std::vector<Chunk> chunks_;
};

}  // namespace dm
