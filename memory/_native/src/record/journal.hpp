// Writes events to a file as they happen. docs/formats.md describes the file.
//
// Events go into a shared mapping of it, so a kill loses none. A process maps two chunks at most,
// and the thread that finds the next one missing maps it, once it has let go of the lock.
#pragma once

#include <optional>

#include "record/rings.hpp"
#include "os/shared_file.hpp"

namespace dm {

std::string json_string(const char* text);

// Not 0 while this process writes a journal. It changes with the file, and at a fork.
extern std::atomic<u32> journal_epoch;

class Journal {
 public:
  struct Entry {
    std::atomic<u64> stamp;
    u64 address, size;
    u32 stack, tags, place, stream;
  };

  // Guards the file, the notes and the making of chunks. Taken before a place's lock.
  std::mutex mutex;

  // Takes over a descriptor of an empty file, or of a journal. Gives 0 or an errno.
  int open(int descriptor, const std::string& name);

  // The other processes stop at their next chunk.
  void end();
  int descriptor();

  bool is_first_process() const { return journal_epoch && !process_; }
  u64 start_ns() const { return start_ns_; }

  // With the mutex held, and the lock free again.
  void after_fork_in_child();

  // With the events' mutex held.
  void push(Lock& lock, const Event& event) {
    const auto& [action, place, address, stream, time_ns, charge] = event;
    if (next_ == current_.to && spare_.size()) {
      full_ = current_;
      current_ = std::exchange(spare_, {});
      next_ = current_.from + sizeof(Entry);
    }
    if (next_ != current_.to) {
      Entry& entry = *static_cast<Entry*>(pointer(next_));
      entry.address = address;
      entry.size = charge.nbytes;
      entry.place = place;
      entry.stack = charge.stack ? charge.stack->id : 0;
      entry.tags = charge.tags ? charge.tags->id : 0;
      entry.stream = u32(stream ^ stream >> 32);
      entry.stamp.store(minus(time_ns, start_ns_) << 8 | u8(action), std::memory_order_release);
      next_ += sizeof(Entry);
    }
    // The other half of the chunk is for the events that threads emit before they get to wait.
    if (current_.to - next_ < current_.size() / 2 && !spare_.size()) Refill::queue(lock);
  }

  // Without the lock, before an event refers to them.
  void introduce(const Ledger& ledger, const Charge& charge) {
    u32 now = journal_epoch.load(std::memory_order_relaxed);
    auto is_new = [=](const Noted* each) { return each && each->noted_in != now; };
    if (is_new(&ledger) || is_new(charge.tags) || is_new(charge.stack)) note_all(ledger, charge);
  }

  void rename(const std::string& name);

  // `fields` are the members of a JSON object.
  void add_note(const char* kind, const std::string& fields);

 private:
  static constexpr u64 UNIT = 4 * KiB;
  // Both are whole units and whole entries.
  static constexpr u64 FIRST_CHUNK = 60 * KiB, LARGEST_CHUNK = 480 * KiB;
  enum Kind : u32 { EVENTS = 1, NOTES };

  struct Header {
    char magic[16];
    u32 version;
    std::atomic<u32> ended;
    u64 start_ns;
    std::atomic<u64> end;
    std::atomic<u32> processes, error;
  };

  struct ChunkHeader {
    char magic[8];
    u32 size, kind, process, unused[5];
  };

  struct Refill final : Garbage {
    bool queued = false;

    static void queue(Lock& lock);
    void destroy() override;
  };

  // The rest is called with the mutex held. Failures leave their cause in errno.

  bool write(const void* data, u64 size, u64 offset);

  // A full disk refuses this, where a write to the mapping would end the process with SIGBUS.
  bool write_zeros(Range extent);
  u64 map(Range extent);

  static void unmap_chunk(Range chunk) { unmap(chunk.size() ? chunk.outer(SYSTEM_PAGE) : chunk); }

  // Its offsets in the file. Empty on failure.
  Range add_chunk(Kind kind, u64 size);
  Range map_events(u64 size);
  bool begin_process();
  void refill();
  bool note(const char* kind, const std::string& fields);
  bool note_process();
  void note_all(const Ledger& ledger, const Charge& charge);
  static std::string describe(const Ledger& ledger);
  static std::string describe(const TagSet& set);
  static std::string describe(const Stack& stack);

  // One process warns, and the others stop at their next chunk.
  void fail();
  void stop();
  void detach();

  // The events' mutex guards these. They are addresses.
  u64 next_ = 0;
  Range current_, spare_, full_;

  std::atomic<u64> start_ns_{0};
  std::atomic<u32> process_{0};
  std::optional<SharedFile> file_;
  Header* header_ = nullptr;
  std::string name_;
  Range notes_;  // the room that is left in the chunk of notes
  u64 notes_size_ = 0;
  u32 epochs_ = 0;
};

extern Journal& journal;

}  // namespace dm
