// The claim that a pool makes before it commits pages.
//
// Most are granted from the table alone. One that may not fit asks the watch for ever better
// figures, so a stale figure can cost time, but never causes a refusal.
#include "job/member.hpp"
#include "pool/purge.hpp"

namespace dm {

namespace {

constexpr u64 LARGE_CLAIM = 16 * MiB;  // a look costs little beside the faults of so many pages

// One more than the position of the job whose limit has refused this thread's last claim, or 0.
__thread std::size_t refused_by = 0;

// A claim is entered before the rows are added up, so of two at once at least one sees the other.
// Gives the shortage, and leaves the claim entered if there is none.
u64 try_claim(const JobLink& link, u64 nbytes, u64 doubt) {
  JobTable& table = link.table();
  link.row().claimed += nbytes;
  u64 claimed = table.claimed();  // before `granted`, into which a claim turns
  u64 shortage = minus(claimed + table.estimate() + doubt, table.level(LIMIT));
  if (shortage) link.row().claimed -= nbytes;
  return shortage;
}

// Whether the job may have grown so much since the last look that it matters to this claim.
bool needs_look(JobTable& table, u64 nbytes) {
  u64 limit = table.level(LIMIT);
  if (limit == UNLIMITED) return false;
  u64 unseen = minus(table.granted, table.granted_at_look) + nbytes;
  return nbytes >= LARGE_CLAIM || 4 * unseen > minus(limit, table.estimate()) ||
         seconds_now() > table.looked_at + 0.5;
}

// A process's first pages hold the scalars that its imports make. Refusing those would save next to
// nothing, and end a new worker before it could pass the error on.
bool is_among_first_pages(const JobLink& link, u64 nbytes) {
  for (int backing = 0; backing < BACKINGS; ++backing)
    nbytes += minus(link.area->committed[backing], link.area->inherited.committed[backing]);
  return nbytes <= 2 * GRANULE;
}

bool make_room(Pool& pool, const JobLink& link, u64 nbytes) {
  JobTable& table = link.table();
  if (is_among_first_pages(link, nbytes)) {
    link.row().claimed += nbytes;
    return true;
  }
  if (needs_look(table, nbytes)) link.ask(LOOK);
  u64 shortage = try_claim(link, nbytes, table.doubt);
  if (!shortage) return true;
  if (shortage > table.doubt && pool.heaps) purge(pool, shortage - table.doubt + GRANULE);
  link.ask(LOOK);
  if (!(shortage = try_claim(link, nbytes, table.doubt))) return true;
  if (shortage <= table.doubt) {
    link.ask(SAMPLE);
    if (!try_claim(link, nbytes, 0)) return true;
  }
  // Only a job that has no room even without the other claims is full.
  for (int round = 0; round < 4; ++round) {
    membership.drop_caches();
    link.ask(DROP);
    if (!try_claim(link, nbytes, 0)) return true;
    if (minus(table.estimate(), table.granted - table.granted_at_look) + nbytes >
        table.level(LIMIT))
      break;
  }
  return false;
}

class JobGate final : public Gate {
 public:
  bool claim(Pool& pool, Claim& claim) override {
    refused_by = 0;
    if (LinksInUse()->empty()) return true;
    claim.nbytes = std::min(claim.nbytes, u64{1} << 52);
    std::size_t granted = 0;
    LinksInUse* links = nullptr;
    try {
      links = new LinksInUse;
      membership.attend();
      while (granted < (*links)->size() && make_room(pool, *(**links)[granted], claim.nbytes))
        ++granted;
      if (granted == (*links)->size()) return (claim.state = links);
      refused_by = granted + 1;
    } catch (const std::bad_alloc&) {
    }
    while (granted--) (**links)[granted]->row().claimed -= claim.nbytes;
    delete links;
    return false;
  }

  void end_claim(const Claim& claim) override {
    std::unique_ptr<LinksInUse> links(static_cast<LinksInUse*>(claim.state));
    if (!links) return;
    for (auto& link : **links) {
      link->area->granted += claim.nbytes;
      link->table().granted += claim.nbytes;
      link->row().claimed -= claim.nbytes;
    }
    for (auto& link : **links) look_if_notable(*link, claim.nbytes);
  }

  bool explain(u64& limit, std::string& details) override {
    LinksInUse links;
    std::size_t number = std::exchange(refused_by, 0);
    if (!number || number > links->size()) return false;
    JobTable& table = (*links)[number - 1]->table();
    limit = table.level(LIMIT);
    details = table.details.read();
    if (table.spill_folder.read().empty())
      details +=
          "\nIf the job is too large and does not leak, `device-memory run --spill DIR` puts "
          "the large tensors and arrays that do not fit on files.";
    else
      details +=
          "\nOnly large tensors and arrays spill. Those in RAM make way for other memory only "
          "while their process has no other thread at work.";
    return true;
  }

  u64 headroom() override {
    constexpr u64 SLACK = 4 * MiB;  // a pool commits a little more than it is asked for
    LinksInUse links;
    u64 room = UNLIMITED;
    for (auto& link : *links) {
      JobTable& table = link->table();
      if (table.level(LIMIT) == UNLIMITED) continue;
      link->ask(SAMPLE);
      u64 limit = table.level(LIMIT);
      if (limit != UNLIMITED)
        room = std::min(room, minus(limit + membership.cached_in(*link), table.estimate() + SLACK));
    }
    return room;
  }

  Room room(bool fresh) override {
    LinksInUse links;
    Room least;
    // Only a sample shows what a fork shares, and how much of that has been copied since.
    u32 forks = process.forks;
    bool has_forked = sampled_forks_ != forks;
    for (auto& link : *links) {
      JobTable& table = link->table();
      u64 limit = table.level(LIMIT);
      if (limit == UNLIMITED) continue;
      if (fresh) link->ask(LOOK);
      bool is_unsure = table.doubt + table.shared_with_forks > limit / 32;
      if (has_forked || (fresh && is_unsure && seconds_now() > next_sample_)) {
        double began = seconds_now();
        link->ask(SAMPLE);
        next_sample_ = began + 10 * (seconds_now() - began);
      }
      u64 claimed = table.claimed();  // before `granted`, into which a claim turns
      u64 used = minus(claimed + table.estimate(), minus(table.cached, link->area->counted_cache));
      if (minus(limit, used) < minus(least.limit, least.used))
        least = {limit, used, table.shared_with_forks};
    }
    sampled_forks_ = forks;  // only now, so that no other thread goes by the old figures
    return least;
  }

  void note_spill(std::string_view line, u64 nbytes) override {
    LinksInUse links;
    for (auto& link : *links) {
      link->table().spill.add(line, nbytes);
      raise_to(link->table().spill.peak, link->area->spilled.load());
    }
  }

  bool is_past_soft_limit() override {
    LinksInUse links;
    return std::any_of(links->begin(), links->end(),
                       [](auto& link) { return link->table().is_past_soft_limit.load(); });
  }

  void note_mappings() override { membership.publish_ranges(); }

 private:
  // So that a short peak is seen, and the soft limit is known to be passed as soon as it is.
  static void look_if_notable(const JobLink& link, u64 nbytes) try {
    JobTable& table = link.table();
    u64 used = table.estimate();
    bool is_peak =
        nbytes >= LARGE_CLAIM && used > table.peak + table.peak / 100 && table.is_watched();
    if (is_peak || (!table.is_past_soft_limit && used > table.level(SOFT_LIMIT))) link.ask(LOOK);
  } catch (const std::bad_alloc&) {
  }

  std::atomic<u32> sampled_forks_{0};
  std::atomic<double> next_sample_{0};
};

}  // namespace

void open_job_gate() {
  static JobGate gate;
  set_gate(&gate);
}

}  // namespace dm
