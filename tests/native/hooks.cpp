// src/hooks/ and the pool on many threads. It is linked with --wrap for the calls below, none of
// which may be made under a lock.
#include <map>

#include "check.hpp"
#include "hooks/spill.hpp"
#include "record/caller.hpp"
#include "record/capture.hpp"
#include "record/stacks.hpp"

static void require(bool condition, const char* what) {
  if (!condition) fail_assert(what, __FILE__, __LINE__);
}

// All of these take up to six arguments of a word each.
#define OUTSIDE_THE_LOCK(name)                                                    \
  extern "C" long __real_##name(long, long, long, long, long, long);              \
  extern "C" long __wrap_##name(long a, long b, long c, long d, long e, long f) { \
    require(!locks_held, #name " is called outside the lock");                    \
    return __real_##name(a, b, c, d, e, f);                                       \
  }

OUTSIDE_THE_LOCK(mmap)
OUTSIDE_THE_LOCK(munmap)
OUTSIDE_THE_LOCK(mremap)
OUTSIDE_THE_LOCK(madvise)
OUTSIDE_THE_LOCK(mprotect)
OUTSIDE_THE_LOCK(open)
OUTSIDE_THE_LOCK(pthread_create)
OUTSIDE_THE_LOCK(pthread_join)
OUTSIDE_THE_LOCK(pthread_mutex_lock)
OUTSIDE_THE_LOCK(_Znwm)    // operator new
OUTSIDE_THE_LOCK(_ZdlPvm)  // operator delete

namespace {

// Host pages, of which one commit and one move in a few fail.
class FailingPages final : public PageSource {
 public:
  FailingPages() : PageSource(SYSTEM_PAGE, true), host_(HugePages::Auto) {}

  Segment reserve(u64 least, u64 wanted) override {
    return host_.reserve(least, ++calls_ % 2 ? least : std::min(wanted, least + 64 * MiB));
  }
  bool release(const Segment& segment, Block* ticket) override {
    return host_.release(segment, ticket);
  }
  bool commit(Range) override { return ++calls_ % 13; }
  Segment extend(u64 end, u64 size) override {
    return ++calls_ % 3 ? host_.extend(end, size) : Segment{};
  }
  bool decommit(Range range) override { return host_.decommit(range); }
  bool can_move() const override { return true; }
  bool move(Range from, u64 to) override { return ++calls_ % 7 && host_.move(from, to); }
  void prepare(Range range, bool huge_pages) override { host_.prepare(range, huge_pages); }

 private:
  HostPages host_;
  std::atomic<u64> calls_{0};
};

struct Held {
  u8* data = nullptr;
  Block* block = nullptr;  // null if it came from the hook
  u64 nbytes = 0;
  u8 mark = 0;

  // Both ends, and a byte in each MiB between.
  template <typename Visit>
  void visit(u64 end, Visit&& each) const {
    for (u64 at = 0; at < end; at += MiB) each(data[at]);
    if (end == nbytes) each(data[end - 1]);
  }
  void check(u64 end, u8 value) const {
    visit(end, [=](u8 byte) { require(byte == value, "contents"); });
  }
  void write() {
    visit(nbytes, [this](u8& byte) { byte = mark; });
  }
};

// Threads swap blocks through these, so that most are freed by another than their maker.
std::atomic<Held*> slots[256];

void drop(Held* held) {
  if (!held) return;
  held->check(held->nbytes, held->mark);
  if (!held->block) {
    require(hook_free(held->data), "the hook knows its block");
  } else {
    if (held->mark % 2) make_pending(held->block);
    free_block(held->block);
  }
  delete held;
}

u64 any_size(std::mt19937_64& random) {
  return 1 + random() % (random() % 32 == 0 ? 7 * MiB : random() % 2 ? 200 : 20 * KiB);
}

void reallocate(Pool& pool, Held& held, u64 nbytes) {
  void* moved = nullptr;
  if (!held.block) {
    moved = hook_reallocate(pool, held.data, nbytes, {16});
  } else if (Block* b = nbytes > held.nbytes ? resize(held.block, nbytes) : nullptr) {
    moved = pointer(user_address(held.block = b));
  }
  if (moved) held.data = static_cast<u8*>(moved);
  held.check(moved ? std::min(held.nbytes, nbytes) : held.nbytes, held.mark);
  if (!moved) return;
  held.nbytes = nbytes;
  held.write();
}

void allocate_and_free(Pool& pool, const TagSet* tags, unsigned seed, int rounds) {
  std::mt19937_64 random(seed);
  thread_tags = tags;
  while (rounds--) {
    Held held;
    held.nbytes = any_size(random);
    HookOptions options{random() % 2 ? 16u : 64u, random() % 2 == 0, random() % 4 == 0};
    if (random() % 2) {
      held.data = static_cast<u8*>(hook_allocate(pool, held.nbytes, options));
      require(address_of(held.data) % options.alignment == 0, "alignment");
      if (held.data && options.zeroed) held.check(held.nbytes, 0);
    } else if ((held.block = allocate(pool, held.nbytes, Reach::Source))) {
      held.data = static_cast<u8*>(pointer(user_address(held.block)));
    }
    if (!held.data) {
      // Make room, or a limit set below what is held could refuse every round that is left.
      drop(slots[random() % 256].exchange(nullptr));
      continue;
    }
    held.mark = 1 + random() % 255;
    held.write();
    while (random() % 6 == 0)
      reallocate(pool, held, random() % 2 ? any_size(random) : held.nbytes + any_size(random));
    drop(slots[random() % 256].exchange(new Held(held)));
  }
}

// The blocks must be those that the events leave, though both were copied while threads worked.
void check_capture(const Capture& capture) {
  std::map<u64, u64> live, last_event;
  for (u64 i = 0, end = 0; i < capture.block_count; ++i) {
    const BlockCopy& b = capture.block(i);
    if (i && b.pool != capture.block(i - 1).pool) end = 0;  // spilled blocks have their own
    require(b.address >= end && (b.starts_segment || b.address == end), "blocks are apart");
    end = b.address + b.size;
    if (b.charge.nbytes) live[b.address + b.guard] = b.charge.nbytes;
  }
  for (u64 i = 0; i < capture.event_count; ++i) {
    const Event& event = capture.event(i);
    if (event.action > Action::FreeCompleted) continue;
    bool held = event.action == Action::Alloc || event.action == Action::FreeRequested;
    last_event[event.address] = held ? event.charge.nbytes : 0;
  }
  for (auto [address, nbytes] : last_event) require(live[address] == nbytes, "one instant");
}

void interfere(Pool& pool, const std::atomic<bool>& done) {
  Ledger& ledger = *pool.ledger;
  for (u64 turn = 0; !done; ++turn) {
    Ring ring(500);
    PeakScope scope;
    start_ring(&ring);
    ledger.open_scope(ledger.allocated, &scope);
    turn % 2 ? end_stack_use() : void(++process.stack_users);
    ledger.set_limit(turn % 3 ? UNLIMITED : 30 * MiB);
    if (turn % 5 == 0) release_cached(pool, turn % 2 ? UNLIMITED : 3 * MiB);
    if (turn % 50 == 0) purger.watch(pool, 0.002, "");
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    Totals totals = ledger.read_totals();
    require(totals.allocated <= totals.reserved, "allocated is within reserved");
    if (turn % 10 == 0) require_sound(ledger);
    ledger.reset_peaks();
    ledger.close_scope(ledger.allocated, &scope);
    check_capture(Capture({&ledger}, &ring, turn % 2));
    stop_ring(&ring);
  }
  if (process.stack_users) end_stack_use();
}

// A job that is now empty, now nearly full and now full.
struct CrowdedJob final : Gate {
  bool claim(Pool&, Claim&) override { return true; }
  void end_claim(const Claim&) override {}
  bool explain(u64&, std::string&) override { return false; }
  u64 headroom() override { return 0; }
  Room room(bool) override { return {100 * MiB, ++calls / 4 % 3 * 77 * MiB, 0}; }
  void note_spill(std::string_view, u64 nbytes) override { spilled += nbytes; }

  std::atomic<u64> calls{0}, spilled{0};
};

void run(const char* name, PageSource* source, bool debug, int rounds) {
  Ledger ledger(name, Memory::Private);
  Tag tag;
  TagSet tags{{}, {&tag}};
  tag.limit = 24 * MiB;
  Pool* pool = prepare_for_hooks(open_pool(ledger, source, true, 0, 64, debug));

  std::atomic<bool> done{false};
  std::thread other([&] { interfere(*pool, done); });
  std::vector<std::thread> team;
  for (unsigned seed = 0; seed < 8; ++seed)
    team.emplace_back(
        [&, seed] { allocate_and_free(*pool, seed % 2 ? &tags : nullptr, seed, rounds); });
  for (std::thread& thread : team) thread.join();
  done = true;
  other.join();
  for (auto& slot : slots) drop(slot.exchange(nullptr));

  require(debugger.collect_faults(ledger).empty(), "no stray write");
  require(destroy_pool(pool), "all address space is back");
  Totals totals = ledger.read_totals();
  require(!totals.allocated && !totals.reserved && !totals.segments, "all memory is back");
  require(!ledger.used && !ledger.purgeable && !ledger.thread_cached, "the inner counts are 0");
  require(totals.allocations == totals.frees, "the counts agree");
  require(totals.frees > u64(rounds), "the limits let work through");
  require(ledger.accounts[&tag].current == 0, "the tag is empty");
  require(!ledger.nodes.in_use() && stacks.by_text.empty() && !cleared_bytes,
          "nothing else is left");
  std::printf("%s: %llu blocks, %llu refusals\n", name,
              static_cast<unsigned long long>(totals.frees),
              static_cast<unsigned long long>(totals.failures));
}

}  // namespace

int main() {
  process.tags_in_use = true;
  static thread_local int count = 0;
  interpreter.read_caller = [](Caller& caller) { caller.hash = ++count % 300; };
  interpreter.write_frames = [](std::string& text) {
    text += std::to_string(count % 300) + std::string(
                                              "\0"
                                              "1\0f\0",
                                              5);
  };
  HostPages host(HugePages::Auto);
  FailingPages failing;
  run("host", &host, false, 20000);
  run("failing", &failing, false, 8000);
  run("debug", &host, true, 500);

  static CrowdedJob job;
  set_gate(&job);
  spill.set_folder("/var/tmp", "memory/");
  run("spilling", &host, false, 1500);
  require(job.spilled && !process.own_figures.spilled, "blocks have spilled, and gone");
}
