#include "record/journal.hpp"

#include "os/fork.hpp"

namespace dm {

std::string json_string(const char* text) {
  std::string out = "\"";
  for (char escaped[8]; *text; ++text)
    if (u8(*text) >= ' ' && *text != '"' && *text != '\\')
      out += *text;
    else
      out.append(escaped, std::snprintf(escaped, sizeof escaped, "\\u%04x", *text));
  return out + '"';
}

std::atomic<u32> journal_epoch{0};

int Journal::open(int descriptor, const std::string& name) {
  std::lock_guard<std::mutex> held(mutex);
  detach();
  file_.emplace(descriptor);
  Header first{{}, 1, 0, nanoseconds_now(), {UNIT}, {0}, {0}};
  std::memcpy(first.magic, "device-memory j\n", sizeof first.magic);
  bool written = file_->size() || (write_zeros({0, UNIT}) && write(&first, sizeof first, 0));
  header_ = static_cast<Header*>(pointer(written ? map({0, UNIT}) : 0));
  name_ = name;
  if (header_ && begin_process()) return 0;
  int error = errno;
  detach();
  return error;
}

void Journal::end() {
  std::lock_guard<std::mutex> held(mutex);
  if (header_) header_->ended = 1;
  detach();
}

int Journal::descriptor() {
  std::lock_guard<std::mutex> held(mutex);
  return file_ ? file_->descriptor() : -1;
}

void Journal::after_fork_in_child() {
  if (!journal_epoch) return;
  stop();
  if (!begin_process()) fail();
}

void Journal::rename(const std::string& name) {
  std::lock_guard<std::mutex> held(mutex);
  name_ = name;
  if (journal_epoch && !note_process()) fail();
}

void Journal::add_note(const char* kind, const std::string& fields) {
  std::lock_guard<std::mutex> held(mutex);
  if (journal_epoch && !note(kind, fields)) fail();
}

bool Journal::write(const void* data, u64 size, u64 offset) {
  for (auto* at = static_cast<const char*>(data); size;) {
    ssize_t done = pwrite(file_->descriptor(), at, size, offset);
    if (done < 0 && errno != EINTR) return false;
    if (done > 0) {
      at += done;
      offset += done;
      size -= done;
    }
  }
  return true;
}

bool Journal::write_zeros(Range extent) {
  static char zeros[LARGEST_CHUNK];
  return write(zeros, extent.size(), extent.from);
}

u64 Journal::map(Range extent) {
  Range pages = extent.outer(SYSTEM_PAGE);
  void* mapped = mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE, MAP_SHARED,
                      file_->descriptor(), pages.from);
  if (mapped == MAP_FAILED) return 0;
  populate({address_of(mapped), address_of(mapped) + pages.size()});  // no fault under the lock
  return address_of(mapped) + extent.from - pages.from;
}

Range Journal::add_chunk(Kind kind, u64 size) {
  if (header_->ended || header_->error) {
    errno = 0;
    return Range{};
  }
  ChunkHeader header{"dmchunk", u32(size), kind, process_, {}};
  u64 from = header_->end.fetch_add(size);
  if (kind == EVENTS && !write_zeros({from, from + size})) return {};
  return write(&header, sizeof header, from) ? Range{from, from + size} : Range{};
}

Range Journal::map_events(u64 size) {
  Range extent = add_chunk(EVENTS, size);
  u64 address = extent.size() ? map(extent) : 0;
  return address ? Range{address, address + size} : Range{};
}

bool Journal::begin_process() {
  process_ = header_->processes++;
  start_ns_ = header_->start_ns;
  notes_ = {};
  notes_size_ = UNIT;
  Range first = note_process() ? map_events(FIRST_CHUNK) : Range{};
  if (!first.size()) return false;
  EventsLock events(events_mutex);
  current_ = first;
  next_ = first.from + sizeof(Entry);
  journal_epoch = ++epochs_;
  ++process.listeners;
  return true;
}

void Journal::refill() {
  Range full;
  u64 size;
  {
    EventsLock events(events_mutex);
    if (!journal_epoch || spare_.size()) return;
    full = std::exchange(full_, {});
    size = std::min(2 * current_.size(), LARGEST_CHUNK);
  }
  unmap_chunk(full);
  Range spare = map_events(size);
  if (!spare.size()) return fail();
  EventsLock events(events_mutex);
  spare_ = spare;
}

bool Journal::note(const char* kind, const std::string& fields) {
  std::string line = std::string("{\"note\":\"") + kind + "\"," + fields + "}\n";
  if (line.size() > notes_.size()) {
    notes_size_ = std::min(2 * notes_size_, LARGEST_CHUNK);
    notes_ = add_chunk(NOTES, std::max(notes_size_, round_up(line.size() + UNIT, UNIT)));
    if (!notes_.size()) return false;
    notes_.from += sizeof(ChunkHeader);
  }
  return write(line.data(), line.size(), std::exchange(notes_.from, notes_.from + line.size()));
}

bool Journal::note_process() {
  return note("process",
              "\"pid\":" + std::to_string(getpid()) + ",\"name\":" + json_string(name_.c_str()));
}

void Journal::note_all(const Ledger& ledger, const Charge& charge) try {
  std::lock_guard<std::mutex> held(mutex);
  auto add = [&](const char* kind, const auto* each) {
    if (!each || !journal_epoch || each->noted_in == journal_epoch) return;
    if (!note(kind, "\"id\":" + std::to_string(each->id) + "," + describe(*each))) fail();
    each->noted_in = journal_epoch.load();
  };
  add("place", &ledger);
  add("tags", charge.tags);
  add("stack", charge.stack);
} catch (const std::bad_alloc&) {  // the events go without their names
}

std::string Journal::describe(const Ledger& ledger) {
  return "\"name\":" + json_string(ledger.name.c_str());
}

std::string Journal::describe(const TagSet& set) {
  std::string names;
  for (const Tag* tag : set.tags)
    names += (names.empty() ? "" : ",") + json_string(tag->name.c_str());
  return "\"names\":[" + names + "]";
}

std::string Journal::describe(const Stack& stack) {
  std::string frames;
  int field = 0;
  for (const char* at = stack.frames(); at < stack.end(); at = std::strchr(at, 0) + 1, ++field) {
    if (field % 3 == 0) frames += (field ? ",[" : "[") + json_string(at);
    if (field % 3 == 1) frames.append(",").append(at);
    if (field % 3 == 2) frames += "," + json_string(at) + "]";
  }
  return "\"module\":" + json_string(stack.module()) + ",\"role\":" + json_string(stack.role()) +
         ",\"frames\":[" + frames + "]";
}

void Journal::fail() {
  if (u32 error = errno, none = 0; error && header_->error.compare_exchange_strong(none, error))
    dprintf(STDERR_FILENO,
            "memory: warning: the recording has stopped, and the program goes on: %s\n",
            std::strerror(error));
  stop();
}

void Journal::stop() {
  Range chunks[3];
  {
    EventsLock events(events_mutex);
    if (journal_epoch.exchange(0)) --process.listeners;
    next_ = 0;
    std::swap(chunks[0], current_);
    std::swap(chunks[1], spare_);
    std::swap(chunks[2], full_);
  }
  for (Range chunk : chunks) unmap_chunk(chunk);
}

void Journal::detach() {
  stop();
  if (header_) unmap_chunk({address_of(header_), address_of(header_) + UNIT});
  header_ = nullptr;
  file_.reset();
}

Journal& journal = *new Journal;

static void after_fork(bool in_child) {
  if (in_child) journal.after_fork_in_child();
  journal.mutex.unlock();
}

static ForkHandlers fork_handlers(ForkStage::Journal, [] { journal.mutex.lock(); }, after_fork);

void Journal::Refill::queue(Lock& lock) {
  static thread_local Refill own;
  if (!std::exchange(own.queued, true)) lock.destroy_afterwards(&own);
}

void Journal::Refill::destroy() {
  int before = errno;
  queued = false;
  std::lock_guard<std::mutex> held(journal.mutex);
  journal.refill();
  errno = before;
}

}  // namespace dm
