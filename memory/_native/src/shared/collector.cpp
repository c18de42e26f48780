#include "shared/collector.hpp"

#include "os/fork.hpp"

namespace dm {

void collect_shared(bool at_caches) try {
  std::vector<std::pair<std::shared_ptr<Attachment>, SharedPages*>> all;
  {
    SharingLock lock(sharing_mutex);
    for (auto& [token, each] : attachments) all.emplace_back(each, each->owner);
  }
  for (auto& [each, owner] : all) {
    each->collect(true);
    if (owner && at_caches) owner->watch_cache();
    SharingLock lock(sharing_mutex);
    auto found = attachments.find(each->table.token());
    if (found != attachments.end() && found->second == each && !each->is_needed())
      attachments.erase(found);
  }
} catch (const std::bad_alloc&) {  // the next look does it
}

class Collector final : public Chore {
 public:
  Collector() : Chore(true) {}

  void start() {
    if (SharingLock lock(sharing_mutex); attachments.empty() || std::exchange(is_due_, true))
      return;
    if (wake()) return;
    SharingLock lock(sharing_mutex);
    is_due_ = false;
  }

 private:
  double work() override {
    collect_shared(true);
    SharingLock lock(sharing_mutex);
    is_due_ = !attachments.empty();
    return is_due_ ? 0.05 : NEVER;
  }

  bool is_due_ = false;
};

static Collector collector;

void start_collector() { collector.start(); }

static void before_fork() {
  sharing_mutex.lock();
  for (auto& [token, each] : attachments) each->before_fork();
}

static void after_fork_in_parent() {
  for (auto& [token, each] : attachments) each->after_fork_in_parent();
  sharing_mutex.unlock();
}

// The parent's pools go on counting the blocks that the child holds, and nothing else.
static void after_fork_in_child() {
  std::vector<Block*> unheld;
  std::vector<Pool*> abandoned;
  for (auto at = attachments.begin(); at != attachments.end();) {
    Attachment& each = *at->second;
    if (each.owner) {
      each.owner->abandon();
      abandoned.push_back(each.owner->pool);
    }
    each.after_fork_in_child(unheld);
    at = each.holds_any() ? std::next(at) : attachments.erase(at);
  }
  sharing_mutex.unlock();
  for (Block* b : unheld) free_block(b);
  for (Pool* pool : abandoned) close_pool(*pool);
}

static ForkHandlers fork_handlers(ForkStage::Shared, before_fork, [](bool in_child) {
  in_child ? after_fork_in_child() : after_fork_in_parent();
});

}  // namespace dm
