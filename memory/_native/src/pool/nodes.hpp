// The nodes that describe blocks. They are mapped by the chunk, outside the lock.
#pragma once

#include <utility>

#include "pool/block.hpp"
#include "os/system.hpp"

namespace dm {

struct NodeArray {
  static constexpr u64 COUNT = (128 * KiB - 64) / sizeof(Block);
  Block nodes[COUNT];
};

struct NodeChunk final : Garbage, NodeArray {
  Block* spare = nullptr;
  u64 in_use = 0;
  Links<NodeChunk> among_all, among_unfilled;

  NodeChunk() {
    for (u64 i = COUNT; i--;) {
      nodes[i].state = State::Spare;
      nodes[i].position = i;
      nodes[i].links.bin.next = std::exchange(spare, &nodes[i]);
    }
  }

  static NodeChunk* of(Block* b) {
    return static_cast<NodeChunk*>(reinterpret_cast<NodeArray*>(b - b->position));
  }
  static Links<NodeChunk>& all_links(NodeChunk* chunk) { return chunk->among_all; }
  static Links<NodeChunk>& unfilled_links(NodeChunk* chunk) { return chunk->among_unfilled; }

  void destroy() override { unmap({address_of(this), address_of(this) + sizeof *this}); }
};

struct NodeReader {
  virtual void read(const Block* b) = 0;
};

class Nodes {
 public:
  u64 spare() const { return spare_; }
  u64 in_use() const { return chunks_ * NodeChunk::COUNT - spare_; }

  void add(NodeChunk* chunk) {
    ++chunks_;
    spare_ += NodeChunk::COUNT;
    all_.push_front(chunk);
    unfilled_.push_back(chunk);
  }

  // There is one: see LockWithNodes.
  Block* take() {
    NodeChunk* chunk = unfilled_.first;
    Block* b = std::exchange(chunk->spare, chunk->spare->links.bin.next);
    ++chunk->in_use;
    --spare_;
    if (!chunk->spare) unfilled_.remove(chunk);
    b->mark = mark_;
    return b;
  }

  // Gives a chunk that has become useless, or null.
  NodeChunk* give_back(Block* b) {
    NodeChunk* chunk = NodeChunk::of(b);
    if (!chunk->spare) unfilled_.push_front(chunk);
    b->state = State::Spare;
    b->links.bin.next = std::exchange(chunk->spare, b);
    --chunk->in_use;
    ++spare_;
    return !chunk->in_use && spare_ >= 2 * NodeChunk::COUNT ? remove(chunk) : nullptr;
  }

  // Likewise, while no node is in use.
  NodeChunk* take_idle_chunk() { return all_.first && !in_use() ? remove(all_.first) : nullptr; }

  template <typename Visit>
  void for_each(Visit&& visit) const {
    for (NodeChunk* chunk = all_.first; chunk; chunk = all_.after(chunk))
      for (Block& b : chunk->nodes)
        if (b.state != State::Spare) visit(&b);
  }

  // A reader gets every block as it is now, though it reads in steps while other threads work.
  // Flipping the mark makes them all unread, and whoever changes an unread block shows it to the
  // reader first. One reader at a time.
  void start_reading(NodeReader* reader) {
    reader_ = reader;
    mark_ = !mark_;
    cursor_ = all_.first;
    position_ = 0;
  }

  void before_change(Block* b) {
    if (!DM_OBSERVED(b->mark != mark_)) return;
    b->mark = mark_;
    reader_->read(b);
  }

  // False once all have been read.
  bool read_next() {
    if (!cursor_) return false;
    if (Block* b = &cursor_->nodes[position_]; b->state != State::Spare) before_change(b);
    if (++position_ == NodeChunk::COUNT) skip_chunk();
    return true;
  }

 private:
  void skip_chunk() {
    cursor_ = all_.after(cursor_);
    position_ = 0;
  }

  DM_SLOW_PATH NodeChunk* remove(NodeChunk* chunk) {
    if (chunk == cursor_) skip_chunk();
    all_.remove(chunk);
    unfilled_.remove(chunk);
    --chunks_;
    spare_ -= NodeChunk::COUNT;
    return chunk;
  }

  List<NodeChunk, NodeChunk::unfilled_links> unfilled_;
  u64 spare_ = 0, chunks_ = 0;
  List<NodeChunk, NodeChunk::all_links> all_;
  NodeReader* reader_ = nullptr;
  NodeChunk* cursor_ = nullptr;
  u64 position_ = 0;
  alignas(64) bool mark_ = false;  // every free reads it, so it stays away from what is written
};

}  // namespace dm
