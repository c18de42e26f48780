#include "pool/ledger.hpp"

#include "pool/lock.hpp"

namespace dm {

Accounts::~Accounts() {
  for (auto& chunk : chunks_) delete[] chunk.load();
}

bool Accounts::open(const Tag* tag) {
  unsigned k = chunk_of(tag->id);
  if (chunks_[k]) return true;
  Account *chunk = new (std::nothrow) Account[u64{1} << k], *none = nullptr;
  if (chunk && !chunks_[k].compare_exchange_strong(none, chunk)) delete[] chunk;
  return chunks_[k];
}

bool Accounts::open(const TagSet& set) {
  return std::all_of(set.tags.begin(), set.tags.end(), [this](Tag* tag) { return open(tag); });
}

void Ledger::lower_recent_need() {
  u64 kept = reserved.current - releasing;
  needed_high = std::min(needed_high, kept);
  churn_slack = std::min(churn_slack, purgeable);
  for (u64& high : needed_history) high = std::min(high, kept);
}

void Ledger::set_limit(u64 nbytes) {
  Lock lock(*this);
  limit = nbytes;
}

void Ledger::set_budget(const Tag* tag, bool has_budget, u64 nbytes) {
  if (!accounts.open(tag)) throw std::bad_alloc();
  Lock lock(*this);
  accounts[tag].has_budget = has_budget;
  accounts[tag].budget = nbytes;
}

u64 Ledger::budget(const Tag* tag) {
  if (!accounts.open(tag)) return tag->limit;
  Lock lock(*this);
  return accounts[tag].limit(tag);
}

void Ledger::open_scope(Gauge& gauge, PeakScope* scope) {
  Lock lock(*this);
  scope->peak = scope->start = gauge.current;
  scope->next = std::exchange(gauge.scopes, scope);
}

u64 Ledger::close_scope(Gauge& gauge, PeakScope* scope) {
  Lock lock(*this);
  PeakScope** link = &gauge.scopes;
  while (*link != scope) link = &(*link)->next;
  *link = scope->next;
  return gauge.current;
}

u64 Ledger::room() {
  const TagSet* open = current_tags();
  if (open && !accounts.open(*open)) return 0;
  Lock lock(*this);
  u64 room = minus(limit, allocated.current + rounding);
  for (std::size_t i = 0; open && i < open->tags.size(); ++i) {
    const Account& account = accounts[open->tags[i]];
    room = std::min(room, minus(account.limit(open->tags[i]), account.counted()));
  }
  return room;
}

u64 Ledger::releasable() {
  Lock lock(*this);
  return purgeable + thread_cached;
}

Totals Ledger::read_totals() {
  Lock lock(*this);
  return {allocated.current, allocated.peak, reserved.current, reserved.peak, cached(), limit,
          allocations,       frees,          failures,         segments};
}

std::vector<Account> Ledger::read_accounts() {
  std::vector<Account> found;
  accounts.in_steps([&](const Account* first, const Account* last) {
    Account copies[Accounts::FIRST];
    {
      Lock lock(*this);
      std::copy(first, last, copies);
    }
    for (const Account& account : copies)
      if (account.tag) found.push_back(account);
  });
  return found;
}

void Ledger::reset_peaks() {
  accounts.in_steps([this](Account* first, Account* last) {
    Lock lock(*this);
    for (; first != last; ++first) first->peak = first->current;
  });
  Lock lock(*this);
  allocated.peak = u64(allocated.current);
  reserved.peak = u64(reserved.current);
}

Ledger::Ledger(const std::string& name, Memory memory) : name(name), memory(memory) {
  std::lock_guard<Mutex> held(process.ledgers_mutex);
  id = ++process.ledgers_made;
  in_job = is_ram() && process.gate;
  next = std::exchange(process.ledgers, this);
}

Ledger::~Ledger() {
  {
    Lock lock(*this);
    drop_spare_nodes(lock);
  }
  std::lock_guard<Mutex> held(process.ledgers_mutex);
  Ledger** link = &process.ledgers;
  while (*link != this) link = &(*link)->next;
  *link = next;
}

void set_gate(Gate* gate) {
  AllLocks all;
  process.gate = gate;
  for (Ledger* each = process.ledgers; each; each = each->next)
    if (each->is_ram() && !std::exchange(each->in_job, true))
      count_allocated_in_jobs(each->allocated.current);
}

void close_accounts(const Tag* tag) {
  AllLocks all;
  for (Ledger* each = process.ledgers; each; each = each->next) each->accounts.close(tag);
}

bool is_referenced(const TagSet& set) {
  if (set.references) return true;
  AllLocks all;  // under its lock a resized block drops its reference, and takes it again
  return set.references;
}

}  // namespace dm
