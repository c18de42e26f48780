// src/record/: threads on two places write one ring and one journal, and no event is lost.
#include "check.hpp"
#include "record/capture.hpp"
#include "record/recorder.hpp"

namespace {

// As docs/formats.md lays the file out.
u64 count_in_journal(int file, Action wanted) {
  u64 count = 0;
  u32 chunk[4];  // the magic, the size and the kind
  for (u64 at = 4 * KiB; pread(file, chunk, sizeof chunk, at) == sizeof chunk; at += chunk[2]) {
    if (chunk[3] != 1) continue;
    std::vector<Journal::Entry> entries(chunk[2] / sizeof(Journal::Entry) - 1);
    REQUIRE(pread(file, static_cast<void*>(entries.data()), chunk[2] - sizeof(Journal::Entry),
                  at + sizeof(Journal::Entry)) > 0);
    for (const Journal::Entry& entry : entries) count += u8(entry.stamp) == u8(wanted);
  }
  return count;
}

}  // namespace

int main() {
  constexpr u64 THREADS = 6, EACH = 20'000;
  HostPlace places[2];
  int file = SharedFile::create();
  Ring ring(4 * THREADS * EACH);
  start_ring(&ring);
  ++process.stack_users;
  REQUIRE(!journal.open(dup(file), "test"));
  on_threads(THREADS + 1, [&](unsigned number) {
    for (u64 i = 0; number < THREADS && i < EACH; ++i)
      free_block(allocate(*places[number % 2].pool, 1 + i % 3000, Reach::Source));
    for (int i = 0; number == THREADS && i < 20; ++i) {
      journal.add_note("test", "\"turn\":" + std::to_string(i));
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
  journal.end();
  stop_ring(&ring);
  end_stack_use();
  REQUIRE(!process.listeners);
  for (Action action : {Action::Alloc, Action::Free})
    REQUIRE(count_in_journal(file, action) == THREADS * EACH);
}
