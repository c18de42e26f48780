#include "os/text.hpp"

namespace dm {

static std::string escaped(const char* format, u8 byte) {
  char text[8];
  return {text, std::size_t(std::snprintf(text, sizeof text, format, byte))};
}

std::string json_string(const std::string& text) {
  std::string out = "\"";
  for (char c : text)
    if (u8(c) >= ' ' && c != '"' && c != '\\')
      out += c;
    else
      out += escaped("\\u%04x", c);
  return out + '"';
}

std::string json_field(const char* name, u64 value) {
  return json_string(name) + ":" + (value == UNLIMITED ? "null" : std::to_string(value)) + ",";
}

// The length of the character at `at`, or 0 if it is no printable one.
static int printable_length(const char* at) {
  u8 first = *at;
  if (first < 0x80) return first >= ' ' && first != 0x7f;
  int length = first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : first >= 0xc0 ? 2 : 0;
  u32 code = first & 0xff >> (length + 1);
  for (int i = 1; i < length; ++i) {
    if ((at[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (at[i] & 0x3f);
  }
  u32 least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  bool is_surrogate = code >= 0xd800 && code < 0xe000;
  bool moves_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return first < 0xf5 && code >= least && code <= 0x10ffff && !is_surrogate && !moves_text ? length
                                                                                           : 0;
}

std::string printable(const std::string& text) {
  std::string out;
  for (const char* at = text.c_str(); *at;) {
    int length = printable_length(at);
    out += length ? std::string(at, length) : escaped("\\x%02x", *at);
    at += std::max(length, 1);
  }
  return out;
}

}  // namespace dm
