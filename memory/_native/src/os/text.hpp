// Putting other people's text, which may be any bytes, into JSON and into messages.
#pragma once

#include <string>

#include "os/numbers.hpp"

namespace dm {

// With its quotes.
std::string json_string(const std::string& text);

// `"name":value,` where UNLIMITED is null.
std::string json_field(const char* name, u64 value);

// Control characters, and bytes that are not UTF-8, become escapes.
std::string printable(const std::string& text);

}  // namespace dm
