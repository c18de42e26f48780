// src/shared/: threads send and receive blocks, and contend for one table from several seats.
#include "check.hpp"
#include "shared/sharing.hpp"

namespace {

void messages_hold_their_blocks() {
  // These live for good, as a shared pool does.
  static Ledger& ledger = *new Ledger("shared", Memory::Shared);
  static SharedPages& pages = *new SharedPages;
  static Pool* counting = open_pool(ledger, nullptr, false, 0, 64, false);
  pages.pool = open_pool(ledger, &pages, true, 0, 64, false);
  std::mutex mutex;
  std::vector<std::pair<Ticket, u64>> sent;
  on_threads(4, [&](unsigned number) {
    for (u64 mark = u64{number} << 32, turn = 0; turn < 3000; ++turn) {
      std::pair<Ticket, u64> message{{}, ++mark};
      int descriptor;
      {
        Hold hold;
        REQUIRE(hold.allocate(pages, 8 + turn % 5000, Reach::Source));
        *static_cast<u64*>(pointer(hold.addresses.from)) = mark;
        REQUIRE(!hold.send(message.first, descriptor) && !hold.is_sole());
      }
      {
        std::lock_guard<std::mutex> held(mutex);
        sent.push_back(message);
        message = sent.front();
        sent.erase(sent.begin());
      }
      Hold hold, again;
      REQUIRE(!hold.receive(message.first, -1, *counting, true));
      REQUIRE(*static_cast<u64*>(pointer(hold.addresses.from)) == message.second);
      REQUIRE(again.receive(message.first, -1, *counting, true) == ESTALE);
    }
  });
  require_sound(ledger);
  REQUIRE(!ledger.allocated.current && !has_unread_messages());
  close_pool(*pages.pool);
}

// Each thread stands for a process. The table has no lock, so all of it must be atomic.
void a_record_is_never_retired_under_a_holder() {
  constexpr unsigned SEATS = 4;
  SharedFile file(SharedFile::create());
  std::vector<HolderTable> tables(SEATS, HolderTable(file));
  Seat seats[SEATS];
  for (unsigned i = 0; i < SEATS; ++i) {
    REQUIRE(i ? tables[i].open() : tables[i].create(1));
    seats[i] = tables[i].take_seat(SharedFile::reopen(file.descriptor()), !i);
    REQUIRE(i ? tables[i].map_records(1, seats[i]) : tables[i].add_record(seats[i]));
  }
  std::atomic<u64> claims{0};
  on_threads(SEATS, [&](unsigned number) {
    HolderTable& table = tables[number];
    while (claims < 20'000) {
      u32 generation = table.generation(0);
      if (!number && !(generation % 2)) {
        table.publish(0, seats[0], {}, {});
        std::this_thread::yield();
        table.subtract(0, seats[0], HolderTable::HOLD);
      } else if (!number) {
        table.retire(0);
      } else if (generation % 2 && table.claim(0, generation, seats[number])) {
        ++claims;
        REQUIRE(table.generation(0) == generation);
        table.release(0, seats[number]);
      }
    }
  });
}

}  // namespace

int main() {
  messages_hold_their_blocks();
  a_record_is_never_retired_under_a_holder();
}
