// Where a pool's address ranges and their pages come from.
//
// A source is called without the lock, from any thread that uses its pool.
#pragma once

#include "os/range_set.hpp"
#include "pool/block.hpp"

namespace dm {

struct Segment {
  u64 address = 0, size = 0;  // no size: there was no room
  void* owner = nullptr;      // the source's own record of it

  Range range() const { return {address, address + size}; }
};

class PageSource {
 public:
  // With a page size of 0 its segments come committed and go back whole, and the pool calls only
  // `reserve` and `release`. Otherwise the pool commits and decommits by the page, and may release
  // any granules of a segment.
  explicit PageSource(u64 page_size, bool cpu_cached = false)
      : page_size(page_size), cpu_cached(cpu_cached) {}
  virtual ~PageSource() = default;

  const u64 page_size;
  // Its pages cost nothing until they are written, and a decommitted range stays writable.
  bool pages_on_demand = false;
  u64 commit_step = GRANULE;             // how far the pool commits ahead of a request
  bool releases_parts = true;            // of a segment, if it has pages
  std::atomic<bool> keeps_pages{false};  // `decommit` has failed, and is not asked again
  // A free block may still have work queued on it, so its pages go back only behind a fence.
  bool is_fenced = false;
  const bool cpu_cached;  // read through the CPU's caches, so equal blocks are worth staggering

  // A segment of `wanted` bytes if that is convenient, and at least of `least`.
  virtual Segment reserve(u64 least, u64 wanted) = 0;

  // Addresses right above a segment's `end`, which become part of it. With no `end`, a new segment
  // that is likely to have room for that. Only a source with pages can, and it need not.
  virtual Segment extend(u64 /*end*/, u64 /*size*/) { return {}; }

  // A source that has to wait gives false, and calls `finish_release(ticket)` once it is done.
  // With no ticket the segment was never counted.
  virtual bool release(const Segment& segment, Block* ticket) = 0;

  // False if there is no room. New pages read as zero, and those that were moved in stay.
  virtual bool commit(Range) { return true; }
  // False if the system keeps the pages.
  virtual bool decommit(Range) { return true; }

  // Undoes what a block's user may have done to these pages: see scrub.hpp.
  virtual void scrub(Range) {}

  // Puts pages of one granule at the same offset in another, and leaves their old range to be
  // decommitted.
  virtual bool can_move() const { return false; }
  virtual bool move(Range /*from*/, u64 /*to*/) { return false; }

  // A large block is about to be handed out, to a caller that does or does not ask for huge pages.
  virtual void prepare(Range, bool /*huge_pages*/) {}
};

// A device that has a capacity and no memory, for replay. One thread at a time may use it.
class MadeUpPages final : public PageSource {
 public:
  explicit MadeUpPages(u64 capacity, u64 page_size = 0) : PageSource(page_size), room_(capacity) {
    releases_parts = false;
  }

  u64 room() const { return room_ - committed_.size(); }

  Segment reserve(u64 least, u64 wanted) override {
    for (u64 size : {wanted, least}) {
      if (size > (page_size ? SPACING : room_)) continue;
      if (!page_size) room_ -= size;
      return {(u64{1} << 62) + made_++ % (1 << 21) * SPACING, size};
    }
    return {};
  }

  bool release(const Segment& segment, Block*) override {
    if (!page_size) room_ += segment.size;
    return true;
  }

  bool commit(Range pages) override {
    if (pages.size() > room()) return false;
    committed_.add(pages);
    return true;
  }

  bool decommit(Range pages) override {
    committed_.remove(pages);
    return true;
  }

 private:
  static constexpr u64 SPACING = u64{1} << 40;  // of its segments, which lie above any real address

  u64 room_, made_ = 0;
  RangeSet committed_;
};

// Segments from code outside the core, which is how any Backend feeds a pool.
class CallbackPages final : public PageSource {
 public:
  using Reserve = Segment (*)(void* context, u64 least, u64 wanted);
  using Release = void (*)(void* context, void* owner, Block* ticket);
  using Change = bool (*)(void* context, Range pages, bool commits);

  CallbackPages(void* context, u64 page_size, Reserve reserve, Release release, Change change)
      : PageSource(page_size),
        context_(context),
        reserve_(reserve),
        release_(release),
        change_(change) {
    releases_parts = false;
    is_fenced = page_size;
    commit_step = std::max(commit_step, page_size);
  }

  Segment reserve(u64 least, u64 wanted) override { return reserve_(context_, least, wanted); }

  bool release(const Segment& segment, Block* ticket) override {
    release_(context_, segment.owner, ticket);
    return false;
  }

  bool commit(Range pages) override { return change_(context_, pages, true); }
  bool decommit(Range pages) override { return change_(context_, pages, false); }

 private:
  void* context_;
  Reserve reserve_;
  Release release_;
  Change change_;
};

}  // namespace dm
