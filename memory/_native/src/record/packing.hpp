// The packed form of events in a journal, which docs/formats.md describes. Each event is stored as
// its difference from the one before it, in numbers of seven bits to the byte.
#pragma once

#include <string_view>

#include "record/channel.hpp"

namespace dm {

// What it gives starts afresh, so such pieces can be joined.
class Packer {
 public:
  void add(const Entry& entry);
  u64 count() const { return count_; }
  std::string take();

 private:
  std::string bytes_;
  u64 size_ = 0, count_ = 0;
  Entry last_{};
};

class Unpacker {
 public:
  explicit Unpacker(std::string_view packed) : at_(packed.begin()), end_(packed.end()) {}

  // Null at the end, and where the bytes are cut off.
  const Entry* next();

 private:
  bool read(u64& number);

  const char *at_, *end_;
  Entry last_{};
};

}  // namespace dm
