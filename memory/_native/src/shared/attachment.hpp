// This process's part in one shared file: its seat, its holds, and finding what nobody holds.
#pragma once

#include <memory>
#include <mutex>
#include <random>

#include "pool/allocate.hpp"
#include "shared/holder_table.hpp"
#include "shared/seat_lock.hpp"

namespace dm {

// Guards every Attachment, and the list of them. It is never held while a pool is called, or while
// pages are allocated for a block or freed.
extern std::mutex& sharing_mutex;
using SharingLock = std::lock_guard<std::mutex>;

class SharedPages;

class Attachment {
 public:
  explicit Attachment(int descriptor) : file(descriptor), table(file) {}

  SharedFile file;  // its descriptor holds no lock, and is needed only to map more and to send
  HolderTable table;
  Seat seat;
  SharedPages* owner = nullptr;  // if this process cuts blocks from the file
  // Otherwise its descriptor is closed once the owner has gone, and its blocks cannot be sent on.
  bool sends = false;

  // These need the lock. On failure the cause is in errno.

  static std::shared_ptr<Attachment> create(SharedPages* owner, const std::string& folder = "");
  static std::shared_ptr<Attachment> join(int lent_descriptor, u64 token);

  // For the owner: a record for a new block, which this process then holds.
  std::optional<u32> publish(Block* b, Range bytes, Range extent);

  // For a record that this process holds.
  std::optional<Ticket> send(u32 r);
  bool is_current(const Ticket& ticket) const;

  // Takes the message's place as a holder, and gives the block's addresses.
  Range receive(const Ticket& ticket);

  // The block that stands for a record in this process's ledger, if any.
  Block*& counted_block(u32 r) { return locals_[r].block; }

  // Gives a block for the caller to free, or null.
  Block* let_go(u32 r);

  bool holds_any() const { return held_records_; }

  bool has_unread_messages();

  // Another process's file stays mapped between its messages, which spares faulting it in again.
  bool is_needed();

  // A forked child holds all that its parent does. That has to be so before either of them goes on,
  // so the parent takes the child's seat. If it cannot, the two use one seat.
  void before_fork();
  void after_fork_in_parent();

  // Adds the blocks that only the parent's receivers hold to `unheld`.
  void after_fork_in_child(std::vector<Block*>& unheld);

  // This one takes the lock itself. It frees the blocks whose last holder has gone: for the owner
  // to its pool, and once there is no owner, to the system. Asking for departures costs a system
  // call for each process.
  void collect(bool ask_for_departures);

 private:
  static constexpr u32 STEP = 4096;  // records for one hold of the lock

  struct Local {
    u32 holds = 0;
    Block* block = nullptr;
  };

  SeatLock& lock() { return locks_[own_lock_]; }
  SeatLock& other_lock() { return locks_[!own_lock_]; }  // a child's, during a fork

  Seat take_seat(SeatLock& kept, bool as_owner);

  // Once the owner's cache has been freed, the rest can be through our own mappings.
  void close_if_unneeded();
  bool map_records();
  Block* recycle(u32 r);
  void retire_some(u32 first, bool all, std::vector<Block*>& freed);

  // With no owner no record comes into use, so any process may free what lies between them.
  void punch_gaps(u32 count);

  std::vector<Local> locals_;  // by record
  std::vector<u32> spare_records_;
  u32 held_records_ = 0, seen_departures_ = 0, seen_releases_ = 0;
  u32 unread_from_ = ~u32{0};  // no record below it has an unread message of ours
  bool has_punched_ = false;
  std::atomic<u64> retired_bytes_{0};
  double unheld_since_ = seconds_now();
  int punching_ = 0;  // the threads that may be using the descriptor outside the lock
  SeatLock locks_[2];
  bool own_lock_ = false;
  Seat child_seat_;
};

}  // namespace dm
