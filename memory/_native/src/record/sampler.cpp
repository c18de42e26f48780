#include "record/sampler.hpp"

#include <cstring>

#include "os/fork.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "record/caller.hpp"
#include "pool/frames.hpp"

namespace dm {

alignas(64 * KiB) std::atomic<u8> Sampler::marks_[MARKS];
static thread_local bool is_unseen;
constexpr const char* KINDS[] = {"python", "native", "storage", "blocks", "imports"};

Sampler::Unseen::Unseen() : was_unseen(std::exchange(is_unseen, true)) {}
Sampler::Unseen::~Unseen() { is_unseen = was_unseen; }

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
  for (u32 kind = 0; kind < std::size(KINDS); ++kind)  // for callers that find the table full
    site_of_frames(state, HeapKind(kind), "");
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

u32 Sampler::site_of_caller(State& state, HeapKind kind) {
  constexpr u64 MOST_CALLERS = 32 * KiB;
  Caller caller;
  interpreter.read_caller(caller);
  u64 key = mix(caller.hash, u64(kind));
  if (auto found = state.by_caller.find(key); found != state.by_caller.end()) return found->second;
  if (state.by_caller.size() >= MOST_CALLERS) state.by_caller.clear();
  std::string frames;
  interpreter.write_frames(frames);
  return state.by_caller[key] = site_of_frames(state, kind, frames);
}

u32 Sampler::site_of_blocks(std::string_view frames) {
  Unseen unseen;
  State& state = *state_;
  std::lock_guard<std::mutex> held(state.mutex);
  return site_of_frames(state, HeapKind::Blocks, frames);
}

// A site keeps the innermost frame, and the first that seems to be the user's. All that the imports
// of installed packages allocate outside our pools is one site.
u32 Sampler::site_of_frames(State& state, HeapKind kind, std::string_view frames) {
  std::vector<Frame> kept;
  for (const Frame& frame : split_frames(frames)) {
    if (kind != HeapKind::Blocks && std::strstr(frame.file, "<frozen importlib._bootstrap"))
      return u32(HeapKind::Imports);
    bool is_users = !frame.seems_installed() && std::strcmp(frame.file, "<string>");
    if (is_users || kept.empty()) kept.push_back(frame);
    if (is_users) break;
  }
  // A model's many layers would each take a site, and push a leak out of the largest.
  if (kind == HeapKind::Blocks && !kept.empty()) kept.erase(kept.begin(), kept.end() - 1);
  std::string text = "{\"kind\":" + json_string(KINDS[int(kind)]) + "," + json_frames(kept) + "}";
  if (auto found = state.by_text.find(text); found != state.by_text.end()) return found->second;
  u32 site = state.by_text.size();
  if (site == HeapTable::SITES || state.text_bytes + text.size() > HeapTable::TEXT_BYTES)
    return u32(kind);
  state.by_text.emplace(text, site);
  for (HeapTable* table : state.tables) {
    text.copy(table->text + state.text_bytes, text.size());
    table->sites[site].bytes = 0;
    table->sites[site].start = state.text_bytes;
    table->sites[site].length = text.size();
    table->sites[site].is_of_blocks = kind == HeapKind::Blocks;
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
