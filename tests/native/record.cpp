// src/record/: threads on two places write one ring and one channel, and no event is lost.
// The sampler's estimate is near the truth, and goes back to 0.
#include "check.hpp"
#include "record/capture.hpp"
#include "record/packing.hpp"
#include "record/recorder.hpp"
#include "record/sampler.hpp"

// Threads allocate made-up addresses, and free each other's.
static void check_sampler(const HeapTable& table) {
  constexpr u64 THREADS = 4, EACH = 100'000, SIZE = 256;
  auto address = [](u64 thread, u64 i) { return pointer((thread + 1) << 32 | i * SIZE); };
  auto held = [&] { return table.sites[int(HeapKind::Native)].bytes.load(); };
  on_threads(THREADS, [&](unsigned number) {
    Sampler::Countdown left{0};
    for (u64 i = 0; i < EACH; ++i)
      sampler.allocated(HeapKind::Native, left, address(number, i), SIZE);
  });
  REQUIRE(distance(held(), THREADS * EACH * SIZE) < THREADS * EACH * SIZE / 10);
  on_threads(THREADS, [&](unsigned number) {
    for (u64 i = 0; i < EACH; ++i) sampler.freeing(address((number + 1) % THREADS, i));
  });
  REQUIRE(held() == 0);
}

int main() {
  constexpr u64 THREADS = 6, EACH = 20'000;
  HostPlace places[2];
  static ChannelHub hub;
  hub.is_open = true;
  auto& channel = *static_cast<Channel*>(pointer(map_shared(sizeof(Channel))));
  Ring ring(4 * THREADS * EACH);
  start_ring(&ring);
  ++process.stack_users;
  channels.open(hub, channel);
  check_sampler(channel.heap);
  u64 counts[16] = {};
  std::string notes;
  std::thread reader([&] {
    for (bool is_last = false; !is_last; usleep(2000)) {
      is_last = !hub.is_open;
      std::string packed, lines;
      channel.drain(packed, lines);
      notes += lines;
      for (Unpacker events(packed); const Entry* each = events.next();) ++counts[each->action()];
    }
  });
  on_threads(THREADS + 1, [&](unsigned number) {
    for (u64 i = 0; number < THREADS && i < EACH; ++i)
      free_block(allocate(*places[number % 2].pool, 1 + i % 3000, Reach::Source));
    for (int i = 0; number == THREADS && i < 20; ++i) {
      // At any one instant, the blocks are those that the events leave.
      Capture capture({&places[0].ledger, &places[1].ledger}, &ring, false);
      u64 live = 0;
      for (u64 k = 0; k < capture.event_count; ++k) {
        REQUIRE(!k || capture.event(k - 1).time_ns <= capture.event(k).time_ns);
        live +=
            (capture.event(k).action == Action::Alloc) - (capture.event(k).action == Action::Free);
      }
      for (u64 k = 0; k < capture.block_count; ++k) live -= capture.block(k).charge.nbytes != 0;
      REQUIRE(!live);
    }
  });
  channels.close();
  hub.is_open = false;
  reader.join();
  stop_ring(&ring);
  end_stack_use();
  REQUIRE(!process.listeners);
  for (Action action : {Action::Alloc, Action::Free})
    REQUIRE(counts[int(action)] == THREADS * EACH);
  REQUIRE(!channel.lost && notes.find("\"name\":\"cpu\"") != notes.npos);
}
