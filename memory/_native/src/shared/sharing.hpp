// The entry points for a shared block's life: allocate, send, receive, let go. Start reading here.
#pragma once

#include "shared/collector.hpp"

namespace dm {

// This process's claim on a shared block, until it is destroyed.
class Hold {
 public:
  Hold() = default;
  Hold(const Hold&) = delete;

  ~Hold();

  Range addresses;
  Block* block = nullptr;  // what stands for it in this process's ledger

  // False if a limit refuses, or there is no room within reach.
  bool allocate(SharedPages& pages, u64 nbytes, Reach reach);

  // The message holds the block until it is read, or until this process ends. Gives 0 or an errno:
  // EBADF if the file has been closed, and EOVERFLOW if it has too many unread messages.
  int send(Ticket& ticket, int& descriptor) const;

  // A ticket that is no message. `descriptor` is -1 if the file has been closed.
  Ticket identify(int& descriptor) const;

  // Gives 0 or an errno: EBADF if it needs a `descriptor` of the file, and ESTALE if the block is
  // gone. The block is counted in `counting`, whatever the limits, since it exists already. If it
  // `may_be_sent`, the file stays open for as long as it is held.
  int receive(const Ticket& ticket, int descriptor, Pool& counting, bool may_be_sent);

  // Whether this process made the block, and no other process or message holds it.
  bool is_sole() const;

 private:
  void count_in(Pool& counting);

  std::shared_ptr<Attachment> in_;
  u32 record_ = 0;
  bool received_ = false;  // from another process, whose pool cannot scrub our mapping
};

// For a ticket that this process has sent.
bool is_held(const Ticket& ticket);
bool has_unread_messages();

// 0, or the errno that says why this system cannot share memory in this way.
int try_sharing();

}  // namespace dm
