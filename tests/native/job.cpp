// src/job/: threads claim room under a limit, while the process samples, leaves and joins again.
#include "job/job.hpp"

#include "check.hpp"

int main() {
  HostPlace places[2];
  REQUIRE(!membership.join(-1, "test"));
  u64 limit = membership.sample(false).used + 2 * GiB;
  REQUIRE(membership.set_limit(limit, true, false) == limit);
  REQUIRE(!allocate(*places[0].pool, 3 * GiB, Reach::Source));
  REQUIRE(refuse(*places[0].pool, 3 * GiB, UNLIMITED).limit == limit);

  // Six of these would pass the limit together.
  std::atomic<u64> held{0}, refused{0};
  std::vector<Block*> blocks(8);
  on_threads(blocks.size(), [&](unsigned number) {
    blocks[number] = allocate(*places[number % 2].pool, 400 * MiB, Reach::Source);
    ++(blocks[number] ? held : refused);
  });
  REQUIRE(held >= 1 && held <= 5);
  REQUIRE(membership.sample(false).processes.at(0).allocated == held * 400 * MiB);
  for (Block* b : blocks)
    if (b) free_block(b);

  std::atomic<bool> done{false};
  on_threads(4, [&](unsigned number) {
    for (int turn = 0; !number && turn < 15; ++turn) {
      membership.keeps_fullest = true;
      membership.sample(turn % 2);
      membership.leave();
      REQUIRE(!membership.join(-1, "again"));
    }
    if (!number) done = true;
    while (!done) {
      Pool& pool = *places[number % 2].pool;
      free_block(allocate(pool, number * MiB, Reach::Source));
      release_cached(pool, UNLIMITED);
      process.gate.load()->headroom();
    }
  });
  REQUIRE(!process.host_figures->allocated);
  for (HostPlace& place : places) require_sound(place.ledger);
  membership.leave();
}
