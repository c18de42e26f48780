#include "pool/process.hpp"

#include "os/fork.hpp"
#include "pool/lock.hpp"

namespace dm {

Process process;
__thread const TagSet* thread_tags = nullptr;
const TagSet NO_TAGS;

static void after_fork(bool in_child) {
  if (in_child) process.tag_readers = 0;
  AllLocks::unlock();
}

static ForkHandlers fork_handlers(ForkStage::Places, AllLocks::lock, after_fork);

void AllLocks::lock() {
  process.ledgers_mutex.lock();
  for (Ledger* each = process.ledgers; each; each = each->next) each->mutex.lock();
}

void AllLocks::unlock() {
  for (Ledger* each = process.ledgers; each; each = each->next) each->mutex.unlock();
  process.ledgers_mutex.unlock();
}

}  // namespace dm
