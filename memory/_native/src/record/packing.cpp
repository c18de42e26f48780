#include "record/packing.hpp"

namespace dm {

constexpr u64 ACTION_MASK = 15, NEW_CONTEXT = 16, TIME_SHIFT = 5;
constexpr u64 LONGEST = 1 + 3 * 10 + 4 * 5;  // bytes of one event

void Packer::add(const Entry& entry) {
  if (bytes_.size() < size_ + LONGEST) bytes_.resize(2 * size_ + LONGEST);
  char* at = &bytes_[size_];
  auto write = [&](u64 number) {
    for (; number >= 0x80; number >>= 7) *at++ = char(number | 0x80);
    *at++ = char(number);
  };
  if (!(entry.action() & ACTION_MASK)) return;
  if (!count_++) write(0);
  bool is_new =
      entry.tags != last_.tags || entry.place != last_.place || entry.stream != last_.stream;
  u64 time = std::max(entry.time(), last_.time());
  write((time - last_.time()) << TIME_SHIFT | (is_new ? NEW_CONTEXT : 0) |
        (entry.action() & ACTION_MASK));
  u64 step = entry.address - last_.address;
  write(step << 1 ^ -(step >> 63));
  write(entry.size);
  write(entry.stack);
  if (is_new)
    for (u32 number : {entry.tags, entry.place, entry.stream}) write(number);
  last_ = entry;
  last_.stamp = time << 8;
  size_ = at - bytes_.data();
}

std::string Packer::take() {
  bytes_.resize(size_);
  std::string packed = std::move(bytes_);
  *this = Packer();
  return packed;
}

bool Unpacker::read(u64& number) {
  number = 0;
  for (int shift = 0; at_ != end_ && shift < 64; shift += 7) {
    u8 byte = *at_++;
    number |= u64(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

const Entry* Unpacker::next() {
  u64 head = 0, step, size, stack;
  while (!head) {
    if (!read(head)) return nullptr;
    if (!head) last_ = {};
  }
  if (!read(step) || !read(size) || !read(stack)) return nullptr;
  last_.stamp = (last_.time() + (head >> TIME_SHIFT)) << 8 | (head & ACTION_MASK);
  last_.address += step >> 1 ^ -(step & 1);
  last_.size = size;
  last_.stack = stack;
  if (!(head & NEW_CONTEXT)) return &last_;
  for (u32* field : {&last_.tags, &last_.place, &last_.stream}) {
    u64 number;
    if (!read(number)) return nullptr;
    *field = number;
  }
  return &last_;
}

}  // namespace dm
