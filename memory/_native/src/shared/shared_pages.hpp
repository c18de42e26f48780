// The page source of the places shared and disk: segments of one unnamed file.
#pragma once

#include "shared/attachment.hpp"

namespace dm {

// The files that this process has open, its own and others', by token.
using Attachments = std::map<u64, std::shared_ptr<Attachment>>;
extern Attachments& attachments;

void start_collector();  // see collector.hpp

// It opens its file for the first segment, and closes it with the last. It is never destroyed.
class SharedPages final : public PageSource {
 public:
  // The file is made in `folder`, and with none in RAM.
  explicit SharedPages(const std::string& folder = "");

  const std::string folder;
  Pool* pool = nullptr;                  // set once, before its first use
  std::atomic<double> idle_seconds{-1};  // negative: never
  // 0, or the errno of the last failure to open or extend the file.
  std::atomic<int> failure{0};

  std::shared_ptr<Attachment> attachment();
  Segment reserve(u64 least, u64 wanted) override;

  // Other processes may have the segment mapped, so it is kept for the next `reserve`.
  bool release(const Segment& segment, Block*) override;
  bool commit(Range range) override;
  bool decommit(Range range) override;

  void scrub(Range pages) override { reset_attributes(pages, false); }

  // Gives a new block its record, or else frees it.
  std::optional<u32> publish(Block* b, std::shared_ptr<Attachment>& in);

  // For the collector: the cache shrinks by the same rules as the cpu place's.
  void watch_cache();

  // In a forked child, under the lock: the file and its pages stay the parent's.
  void abandon();

 private:
  struct Mapped {
    Range extent;
    bool in_use;
  };

  Segment open_segment(u64 least, u64 wanted);

  // Gives the last reference, to be dropped outside the lock.
  std::shared_ptr<Attachment> close_if_unused();
  Range offsets_of(Range range) const;
  std::pair<std::shared_ptr<Attachment>, Range> locate(Range range);

  // The sharing mutex guards these two.
  std::shared_ptr<Attachment> attachment_;
  std::map<u64, Mapped> segments_;  // by address
  std::optional<CacheWatch> watch_;
};

}  // namespace dm
