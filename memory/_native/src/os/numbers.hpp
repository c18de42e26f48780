// Sizes, address ranges and their arithmetic.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <string>

namespace dm {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

constexpr u64 KiB = 1024, MiB = 1024 * KiB, GiB = 1024 * MiB;
constexpr u64 UNLIMITED = ~u64{0};
// One huge page, and what one page table covers. Segments are multiples of it.
constexpr u64 GRANULE = 2 * MiB;

// A unit is a power of two.
constexpr u64 round_down(u64 n, u64 unit) { return n & ~(unit - 1); }
constexpr u64 round_up(u64 n, u64 unit) { return round_down(n + unit - 1, unit); }
constexpr u64 minus(u64 a, u64 b) { return a > b ? a - b : 0; }
constexpr u64 distance(u64 a, u64 b) { return a > b ? a - b : b - a; }
constexpr u64 hash_bits(u64 n, unsigned bits) { return (n * 0x9E3779B97F4A7C15) >> (64 - bits); }

// A hash of one more number.
constexpr u64 mix(u64 hash, u64 n) {
  __uint128_t product = __uint128_t(hash ^ n ^ 0xA0761D6478BD642F) * 0x9E3779B97F4A7C15;
  return u64(product) ^ u64(product >> 64);
}

template <typename T>
void raise_to(std::atomic<T>& figure, T value) {
  for (T seen = figure; seen < value && !figure.compare_exchange_weak(seen, value);) continue;
}

inline std::string format_size(u64 n) {
  if (n < KiB) return std::to_string(n) + " B";
  const char* units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  int unit = (63 - __builtin_clzll(n)) / 10 - 1;
  // As "%.2f" would, to the nearest and then to even, in a tenth of its time.
  int shift = 10 * (unit + 1);
  __uint128_t scaled = __uint128_t(n) * 100;
  u64 hundredths = (scaled + (u64{1} << (shift - 1)) - 1 + (scaled >> shift & 1)) >> shift;
  const char tail[] = {'.', char('0' + hundredths / 10 % 10), char('0' + hundredths % 10), ' ', 0};
  return std::to_string(hundredths / 100) + tail + units[unit];
}

inline void* pointer(u64 address) { return reinterpret_cast<void*>(address); }
inline u64 address_of(const void* data) { return reinterpret_cast<u64>(data); }

// Empty when `to` is not above `from`.
struct Range {
  u64 from = 0, to = 0;

  u64 size() const { return minus(to, from); }
  // The whole units that lie inside it.
  Range inner(u64 unit) const { return {round_up(from, unit), round_down(to, unit)}; }
  Range outer(u64 unit) const { return {round_down(from, unit), round_up(to, unit)}; }
  // What is left of it below a part of it, and above. An empty part leaves all of it below.
  Range below(Range part) const {
    return part.size() ? Range{from, std::min(to, part.from)} : *this;
  }
  Range above(Range part) const {
    return part.size() ? Range{std::max(from, part.to), to} : Range{};
  }
};

}  // namespace dm
