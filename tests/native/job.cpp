// src/job/: threads claim room under a limit, while the process samples, leaves and joins again.
#include "job/member.hpp"

#include "check.hpp"
#include "os/text.hpp"

namespace {

u64 sampled(const char* key) {
  LinksInUse links;
  links->back()->ask(SAMPLE);
  std::string text = links->back()->table().figures.read();
  return std::strtoull(text.c_str() + text.find(key) + std::strlen(key), nullptr, 10);
}

}  // namespace

int main() {
  REQUIRE(printable("\xc3\xa9\x1b\xc2\x9b\xc3") == "\xc3\xa9\\x1b\\xc2\\x9b\\xc3");
  HostPlace places[2];
  JobAddress address;
  REQUIRE(!membership.found("test", address));
  u64 limit = sampled("\"used\":") + 2 * GiB;
  REQUIRE(membership.set_level(LIMIT, limit, true) == limit);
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
  REQUIRE(sampled("\"allocated\":") == held * 400 * MiB);
  for (Block* b : blocks)
    if (b) free_block(b);

  std::atomic<bool> done{false};
  on_threads(4, [&](unsigned number) {
    for (int turn = 0; !number && turn < 15; ++turn) {
      REQUIRE(sampled("\"pid\":") == own_pid_in_proc());
      membership.leave();
      REQUIRE(!membership.found("again", address));
    }
    if (!number) done = true;
    while (!done) {
      Pool& pool = *places[number % 2].pool;
      free_block(allocate(pool, number * MiB, Reach::Source));
      release_cached(pool, UNLIMITED);
      process.gate.load()->headroom();
    }
  });
  REQUIRE(!process.host_figures[0]->allocated);
  for (HostPlace& place : places) require_sound(place.ledger);
  membership.leave();
}
