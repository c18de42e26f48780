#include "record/sampler.hpp"

#include <cstring>

#include "os/fork.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "record/caller.hpp"

namespace dm {

alignas(64 * KiB) std::atomic<u8> Sampler::marks_[MARKS];
static thread_local bool is_unseen;
constexpr const char* KINDS[] = {"python", "native", "storage"};

Sampler::Unseen::Unseen() : was_unseen(std::exchange(is_unseen, true)) {}
Sampler::Unseen::~Unseen() { is_unseen = was_unseen; }

static std::string site_text(const char* kind, const std::string& frames) {
  return "{\"kind\":" + json_string(kind) + ",\"frames\":[" + frames + "]}";
}

void Sampler::open(HeapTable& table) {
  Unseen unseen;
  State& state = *state_;
  std::lock_guard<std::mutex> held(state.mutex);
  while (!state.samples.empty()) remove(state, state.samples.begin()->first);
  state.by_caller.clear();
  state.by_text.clear();
  state.text_bytes = 0;
  state.tables.push_back(&table);
  for (HeapTable* each : state.tables) each->count = 0;
  for (const char* kind : KINDS)  // for callers that find the table full
    site_with(state, site_text(kind, ""));
  pid_ = getpid();
}

void Sampler::close() {
  if (pid_.exchange(0) != getpid()) return;
  Unseen unseen;
  State& state = *state_;
  std::lock_guard<std::mutex> held(state.mutex);
  state.tables.clear();
}

void Sampler::after_fork_in_child() {
  if (!pid_.exchange(0)) return;
  state_ = new State;
  discard_pages({address_of(marks_), address_of(marks_ + MARKS)});
}

// A regular stride could keep in step with a loop, and always miss one of its lines.
static std::int64_t next_stride() {
  static std::atomic<u64> draws{0};
  return Sampler::INTERVAL / 2 + hash_bits(mix(++draws, nanoseconds_now()), 32) % Sampler::INTERVAL;
}

void Sampler::sample(HeapKind kind, Countdown& left, void* data, u64 nbytes) {
  if (!data) return;
  u64 weight = nbytes;
  if (nbytes < u64(INTERVAL)) {
    std::int64_t now = left.load(std::memory_order_relaxed);
    if (!now) now = next_stride() / 2;  // a new thread's
    now -= (nbytes + 15) & ~u64{15};
    for (weight = 0; now <= 0; weight += INTERVAL) now += next_stride();
    left.store(now, std::memory_order_relaxed);
  }
  // A child may allocate before its fork's handlers have run.
  if (!weight || is_unseen || !pid_ || pid_ != getpid()) return;
  Unseen unseen;
  int error = errno;
  State& state = *state_;
  try {
    std::lock_guard<std::mutex> held(state.mutex);
    remove(state, data);  // if its free went round the hooks
    u32 site = site_of_caller(state, kind);
    state.samples[data] = {site, weight};
    if (u8 count = mark_of(data); count < 255) mark_of(data) = count + 1;
    for (HeapTable* table : state.tables) table->sites[site].bytes += weight;
  } catch (const std::bad_alloc&) {  // it goes unsampled
  }
  errno = error;
}

void Sampler::forget(const void* data) {
  if (is_unseen || !pid_ || pid_ != getpid()) return;
  Unseen unseen;
  State& state = *state_;
  std::lock_guard<std::mutex> held(state.mutex);
  remove(state, data);
}

void Sampler::remove(State& state, const void* data) {
  auto found = state.samples.find(data);
  if (found == state.samples.end()) return;
  for (HeapTable* table : state.tables)
    table->sites[found->second.site].bytes -= found->second.weight;
  if (u8 count = mark_of(data); count < 255) mark_of(data) = count - 1;
  state.samples.erase(found);
}

static bool seems_installed(const char* file) {
  for (const char* part : {"-packages/", "/lib/python3", "/lib64/python3", "<frozen ", "<string>"})
    if (std::strstr(file, part)) return true;
  return false;
}

// A site keeps the innermost frame, and the first that seems to be the user's. All that the imports
// of installed packages allocate is one site.
static std::string describe_caller(HeapKind kind) {
  std::string all, kept;
  interpreter.write_frames(all);
  auto next = [](const char* field) { return std::strchr(field, 0) + 1; };
  for (const char* file = all.data(); file < all.data() + all.size();) {
    const char *line = next(file), *function = next(line);
    if (std::strstr(file, "<frozen importlib._bootstrap")) return site_text("imports", "");
    bool is_users = !seems_installed(file);
    if (is_users || kept.empty())
      kept += (kept.empty() ? "[" : ",[") + json_string(file) + "," + line + "," +
              json_string(function) + "]";
    if (is_users) break;
    file = next(function);
  }
  return site_text(KINDS[int(kind)], kept);
}

u32 Sampler::site_of_caller(State& state, HeapKind kind) {
  constexpr u64 MOST_CALLERS = 32 * KiB;
  Caller caller;
  interpreter.read_caller(caller);
  u64 key = mix(caller.hash, u64(kind));
  if (auto found = state.by_caller.find(key); found != state.by_caller.end()) return found->second;
  if (state.by_caller.size() >= MOST_CALLERS) state.by_caller.clear();
  u32 site = site_with(state, describe_caller(kind));
  return state.by_caller[key] = site == HeapTable::SITES ? u32(kind) : site;
}

// Gives SITES if there is no room.
u32 Sampler::site_with(State& state, const std::string& text) {
  if (auto found = state.by_text.find(text); found != state.by_text.end()) return found->second;
  u32 site = state.by_text.size();
  if (site == HeapTable::SITES || state.text_bytes + text.size() > HeapTable::TEXT_BYTES)
    return HeapTable::SITES;
  state.by_text.emplace(text, site);
  for (HeapTable* table : state.tables) {
    text.copy(table->text + state.text_bytes, text.size());
    table->sites[site].bytes = 0;
    table->sites[site].start = state.text_bytes;
    table->sites[site].length = text.size();
    table->count = site + 1;
  }
  state.text_bytes += text.size();
  return site;
}

Sampler& sampler = *new Sampler;

static ForkHandlers fork_handlers(ForkStage::Sampler, nullptr, [](bool in_child) {
  if (in_child) sampler.after_fork_in_child();
});

}  // namespace dm
