// The longest hold of the pool's lock, in CPU time, with a million blocks live and recording on.
//
// Interrupts and a hypervisor's pauses count as a thread's CPU time too, and among millions of
// holds some always meet one. So the same work runs in several forked processes, and each hold
// counts at its shortest. It prints a line for each phase: its name, its holds, and the longest in
// microseconds, by that rule and as it came.
#include <sys/wait.h>
#include <time.h>

#include <algorithm>
#include <cstdint>
#include <random>

#include "hooks/hooks.hpp"
#include "record/caller.hpp"
#include "record/capture.hpp"

namespace {

constexpr int RUNS = 5;
constexpr std::size_t MOST_HOLDS = 20'000'000;

struct Hold {
  std::uint32_t shortest_ns, longest_ns;
};

Hold* holds;  // shared with the forked processes
std::size_t hold_count = 0;
std::uint64_t held_since;

}  // namespace

// The build names it in DM_LOCK_PROBE.
void probe(bool held) {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  std::uint64_t ns = now.tv_sec * 1'000'000'000ull + now.tv_nsec;
  if (held) return void(held_since = ns);
  Hold& hold = holds[hold_count++];
  std::uint32_t took = ns - held_since;
  hold = {hold.longest_ns ? std::min(hold.shortest_ns, took) : took,
          std::max(hold.longest_ns, took)};
}

using namespace dm;

void run(bool last) {
  auto phase = [=](const char* name, auto&& work) {
    std::size_t first = hold_count;
    work();
    Hold most{};
    for (std::size_t i = first; i < hold_count; ++i)
      most = {std::max(most.shortest_ns, holds[i].shortest_ns),
              std::max(most.longest_ns, holds[i].longest_ns)};
    if (last)
      std::printf("%s\t%zu\t%.1f\t%.1f\n", name, hold_count - first, most.shortest_ns / 1e3,
                  most.longest_ns / 1e3);
  };
  static Ledger ledger("cpu", Memory::Private);
  static HostPages pages(HugePages::Auto);
  Pool& pool = *prepare_for_hooks(open_pool(ledger, &pages, true, 0, 64, false));
  std::mt19937_64 random(0);
  static int count = 0;
  interpreter.read_caller = [](Caller& caller) { caller.hash = ++count % 100'000; };
  interpreter.write_frames = [](std::string& text) { text += std::to_string(count % 100'000); };
  process.stack_users = 1;
  static Ring ring(1'000'000);
  start_ring(&ring);

  std::vector<void*> live(1'000'000);
  auto allocate = [&] {
    u64 most = random() % 1000 == 0 ? 4 * MiB : random() % 2 ? 1000 : 16 * KiB;
    return hook_allocate(pool, 1 + random() % most, {16});
  };
  phase("Allocating a million blocks", [&] { std::generate(live.begin(), live.end(), allocate); });
  phase("Replacing them at random", [&] {
    for (std::size_t i = 0; i < live.size(); ++i) {
      void*& data = live[random() % live.size()];
      hook_free(data);
      data = allocate();
    }
  });
  phase("Capturing them, with a full ring", [&] { Capture({&ledger}, &ring, false); });
  phase("Freeing half, and purging the holes", [&] {
    for (std::size_t i = 0; i < live.size(); i += 2) hook_free(live[i]);
    ledger.set_limit(ledger.allocated.current);
    release_cached(pool, UNLIMITED);
  });
  phase("Freeing the rest", [&] {
    for (std::size_t i = 1; i < live.size(); i += 2) hook_free(live[i]);
    close_pool(pool);
  });
  phase("Nothing, for comparison", [] {
    for (int i = 0; i < 2'000'000; ++i) Lock lock(ledger);
  });
}

int main() {
  holds = static_cast<Hold*>(mmap(nullptr, MOST_HOLDS * sizeof(Hold), PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  // Each child starts from the same addresses, and so takes the same steps.
  for (int i = 1, status = 0; i <= RUNS; ++i) {
    if (!fork()) {
      run(i == RUNS);
      return 0;
    }
    if (wait(&status) < 0 || status) return 1;
  }
}
