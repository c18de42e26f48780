#include "pool/debug.hpp"

#include "os/fork.hpp"
#include "pool/frames.hpp"

namespace dm {

void Debugger::guard(const Block* b) try {
  std::lock_guard<std::mutex> held(mutex);
  paint(b, FILL_NEW);
  pools_[b->pool].guarded.insert(b);
} catch (const std::bad_alloc&) {  // then it is inspected at its free alone
}

void Debugger::quarantine(Block* b, u64 room) {
  std::lock_guard<std::mutex> held(mutex);
  inspect(b, false);
  paint(b, FILL_FREED);
  try {
    Watched& watched = pools_[b->pool];
    watched.guarded.erase(b);
    watched.freed.push_back(b);
    watched.freed_bytes += b->size;
    if (watched.freed_bytes > room) drain(watched, room / 2);
  } catch (const std::bad_alloc&) {
    let_go(b);
  }
}

void Debugger::drain_quarantine(const Pool& pool) {
  std::lock_guard<std::mutex> held(mutex);
  auto found = pools_.find(&pool);
  if (found == pools_.end()) return;
  drain(found->second, 0);
  if (found->second.guarded.empty()) pools_.erase(found);
}

std::vector<std::string> Debugger::collect_faults(const Ledger& ledger) {
  std::lock_guard<std::mutex> held(mutex);
  for (auto& [pool, watched] : pools_) {
    if (pool->ledger != &ledger) continue;
    for (const Block* b : watched.guarded) inspect(b, false);
    for (const Block* b : watched.freed) inspect(b, true);
  }
  return std::exchange(faults_, {});
}

void Debugger::drain(Watched& watched, u64 keep) {
  // The oldest goes only if those after it come to `keep` without it.
  while (!watched.freed.empty() && watched.freed_bytes - watched.freed.front()->size >= keep) {
    Block* b = watched.freed.front();
    watched.freed.pop_front();
    watched.freed_bytes -= b->size;
    inspect(b, true);
    let_go(b);
  }
}

void Debugger::let_go(Block* b) {
  Lock lock(b);
  before_change(lock, b);
  drop_reference(lock, b->use.charge.stack);
  return_to_cache(lock, b);
}

void Debugger::paint(const Block* b, u8 fill) {
  if (b->pool->abandoned) return;
  std::memset(pointer(b->address), FILL_GUARD, b->size);
  std::memset(pointer(user_address(b)), fill, b->use.charge.nbytes);
}

void Debugger::inspect(const Block* b, bool freed) {
  if (b->pool->abandoned) return;
  Range bytes{user_address(b), user_address(b) + b->use.charge.nbytes};
  expect(b, {b->address, bytes.from}, FILL_GUARD, "write before the start");
  expect(b, {bytes.to, b->end()}, FILL_GUARD, "write past the end");
  if (freed) expect(b, bytes, FILL_FREED, "write after free");
}

void Debugger::expect(const Block* b, Range range, u8 fill, const char* what) {
  auto* bytes = static_cast<u8*>(pointer(range.from));
  u64 n = range.size();
  if (!n || (bytes[0] == fill && !std::memcmp(bytes, bytes + 1, n - 1))) return;
  u64 at = std::find_if(bytes, bytes + n, [=](u8 c) { return c != fill; }) - bytes;
  report(b, what, static_cast<long long>(range.from + at - user_address(b)));
  std::memset(bytes, fill, n);
}

void Debugger::report(const Block* b, const char* what, long long offset) try {
  const Charge& charge = b->use.charge;
  std::string text = std::string(what) + " at offset " + std::to_string(offset) + " of a " +
                     std::to_string(charge.nbytes) + "-byte block on " + b->pool->ledger->name +
                     ", allocated at (innermost call first):";
  std::vector<Frame> frames = split_frames(charge.stack ? charge.stack->frames() : "");
  frames.resize(std::min<u64>(frames.size(), 12));
  for (auto [file, line, function] : frames)
    text += std::string("\n  ") + file + ":" + line + " in " + function;
  std::fprintf(stderr, "device-memory: %s\n", text.c_str());
  if (faults_.size() < 100) faults_.push_back(text);
} catch (const std::bad_alloc&) {
  std::fprintf(stderr, "device-memory: %s\n", what);
}

Debugger& debugger = *new Debugger;

static ForkHandlers fork_handlers(
    ForkStage::Debugger, [] { debugger.mutex.lock(); }, [](bool) { debugger.mutex.unlock(); });

}  // namespace dm
