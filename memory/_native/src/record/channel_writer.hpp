// This process's end of its channels: one for each job around it that is being recorded.
//
// An event is pushed under a place's lock, where nothing may wait. So a thread that has filled a
// ring to half waits for the reader afterwards, and the other half is for the threads behind it.
#pragma once

#include "record/channel.hpp"
#include "record/rings.hpp"

namespace dm {

class ChannelWriter {
 public:
  // Guards opening, closing and the notes. Taken before a place's lock.
  std::mutex mutex;

  bool is_open() const { return epoch_.load(std::memory_order_relaxed); }

  // Both must stay mapped until `close`. Blocks from before are left out.
  void open(ChannelHub& hub, Channel& channel);
  void close();
  void close_with_mutex_held();

  // With the events' mutex held.
  void push(Lock& lock, const Event& event);

  // A child of this process has been ended by a signal.
  void note_death(u32 pid, int signal);

  // Without the lock, before an event refers to them.
  void introduce(const Ledger& ledger, const Charge& charge) {
    u32 now = epoch_.load(std::memory_order_relaxed);
    auto is_new = [=](const Noted* each) { return each && each->noted_in != now; };
    if (is_new(&ledger) || is_new(charge.tags) || is_new(charge.stack)) note_all(ledger, charge);
  }

 private:
  struct Outlet {
    ChannelHub* hub;
    Channel* channel;
    bool is_populated = false;
    u64 stalled_at = UNLIMITED;  // the reader's `reads` when it was last given up on
  };

  struct Wait final : Garbage {
    bool queued = false;

    static void queue(Lock& lock);
    void destroy() override;
  };

  // False if the reader has closed, or has not read for some seconds: the program matters more.
  template <typename HasRoom>
  static bool wait_until(Outlet& outlet, HasRoom&& has_room);
  static void note(Outlet& outlet, const std::string& line);
  void note_all(const Ledger& ledger, const Charge& charge);

  // These change with both mutexes held.
  Outlet outlets_[MOST_JOBS];
  int count_ = 0;
  u32 last_old_stack_ = 0, epochs_ = 0;
  std::atomic<u32> epoch_{0};  // it changes with the channels, and is 0 with none
};

extern ChannelWriter& channels;

}  // namespace dm
