// src/pool/: its own checks can fail, places do not wait for each other, and the two seams work.
#include "check.hpp"

namespace {

void the_walk_finds_each_kind_of_damage() {
  Ledger ledger("made up", Memory::Device);
  MadeUpPages pages(GiB);
  Pool* pool = open_pool(ledger, &pages, true, 0, 256, false);
  Block *low = allocate(*pool, 1000, Reach::Source), *high = allocate(*pool, 1000, Reach::Source);
  require_sound(ledger);
  for (u64* figure : {&low->size, &high->address, &high->above->size, &low->use.charge.nbytes,
                      &ledger.used, &ledger.purgeable, &ledger.segments, &ledger.releasing}) {
    *figure += 4 * MiB;
    REQUIRE(verify(ledger));
    *figure -= 4 * MiB;
  }
  free_block(low);
  free_block(high);
  require_sound(ledger);
  REQUIRE(destroy_pool(pool));
}

void misuse_fails_an_assert() {
  HostPlace place, other;
  Block *b = allocate(*place.pool, 100, Reach::Source),
        *next = allocate(*place.pool, 100, Reach::Source);
  REQUIRE(dies_saying("State::Live", [&] {
    free_block(b);
    free_block(b);
  }));
  REQUIRE(dies_saying("may_become", [&] {
    Lock lock(b);
    set_state(lock, b, State::Purged);
  }));
  REQUIRE(dies_saying("lock.ledger", [&] {
    Lock lock(other.ledger);
    end_use(lock, b);
  }));
  REQUIRE(dies_saying("locks_held", [&] {
    Lock lock(b);
    map_table(SYSTEM_PAGE);
  }));
  free_block(b);
  free_block(next);
}

void the_sanitizer_sees_inside_the_pool() {
#ifdef __SANITIZE_ADDRESS__
  HostPlace place;
  for (u64 nbytes : {u64{24}, u64{5000}, 3 * MiB + 8}) {
    auto* data =
        static_cast<volatile char*>(hook_allocate(*prepare_for_hooks(place.pool), nbytes, {16}));
    data[nbytes - 1] = 1;
    REQUIRE(dies_saying("use-after-poison", [&] { data[nbytes] = 1; }));
    hook_free(const_cast<char*>(data));
    REQUIRE(dies_saying("use-after-poison", [&] { data[0] = 1; }));
  }
#endif
}

void one_place_works_while_another_is_locked() {
  HostPlace busy, idle;
  Lock lock(busy.ledger);
  on_threads(1, [&](unsigned) { free_block(allocate(*idle.pool, 100, Reach::Source)); });
}

struct Turnstile final : Gate {
  bool is_open = false;
  int claims = 0;

  bool claim(Pool&, Claim&) override {
    claims += is_open;
    return is_open;
  }
  void end_claim(const Claim&) override { --claims; }
  bool explain(u64& limit, std::string& details) override {
    limit = 7;
    details = " Ask again.";
    return true;
  }
  u64 headroom() override { return 0; }
};

void the_gate_is_asked_before_pages_are_committed() {
  static Turnstile gate;
  HostPlace place;
  set_gate(&gate);
  REQUIRE(!allocate(*place.pool, 100, Reach::Source) && !place.ledger.reserved.current);
  const Refusal& refusal = refuse(*place.pool, 100, UNLIMITED);
  REQUIRE(refusal.limit == 7 && refusal.message.find("Ask again") != std::string::npos);
  gate.is_open = true;
  Block* b = allocate(*place.pool, 100, Reach::Source);
  REQUIRE(b && !gate.claims && process.host_figures[0]->allocated == 100);
  free_block(b);
}

}  // namespace

int main() {
  the_walk_finds_each_kind_of_damage();
  misuse_fails_an_assert();
  the_sanitizer_sees_inside_the_pool();
  one_place_works_while_another_is_locked();
  the_gate_is_asked_before_pages_are_committed();
}
